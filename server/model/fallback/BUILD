cc_library(
    name = "channel",
    srcs = ["channel.cc"],
    hdrs = ["channel.h"],
    deps = [
        "//base:tensor",
        "//base:text",
    ],
)

cc_library(
    name = "process",
    srcs = ["process.cc"],
    hdrs = ["process.h"],
    visibility = ["//server/loader:__subpackages__"],
    deps = [
        ":channel",
        "//base:host_memory",
    ],
)

cc_library(
    name = "program",
    srcs = ["main.cc"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":channel",
        "@env//:onnxruntime",
    ],
    alwayslink = True,
)

cc_library(
    name = "runner",
    srcs = ["fallback_runner.cc"],
    hdrs = ["fallback_runner.h"],
    visibility = ["//server/model:__subpackages__"],
    deps = [
        "//kernels:backend",
        "//server/model:call",
    ],
)

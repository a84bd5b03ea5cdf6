package(default_visibility = ["//visibility:public"])

# The server links neither this nor the next.
cc_library(
    name = "audio",
    srcs = ["audio.cc"],
    hdrs = ["audio.h"],
    visibility = [
        "//bench/serve:__pkg__",
        "//client/cli:__pkg__",
    ],
    deps = [
        ":file",
        "//base:text",
        "@env//:sndfile",
    ],
)

cc_library(
    name = "csv",
    srcs = [
        "csv.cc",
        "csv_rows.cc",
        "csv_rows.h",
    ],
    hdrs = ["csv.h"],
    linkopts = ["-liconv"],
    visibility = ["//client/cli:__pkg__"],
    deps = [
        "//base:result",
        "//base:text",
        "@env//:grpc",  # For Abseil.
    ],
)

cc_library(
    name = "descriptor",
    hdrs = ["descriptor.h"],
)

cc_library(
    name = "file",
    srcs = [
        "file.cc",
        "new_file.cc",
    ],
    hdrs = [
        "ending.h",
        "file.h",
        "new_file.h",
    ],
    deps = [
        ":descriptor",
        "//base:result",
        "//base:text",
    ],
)

cc_library(
    name = "json_depth",
    hdrs = ["json_depth.h"],
    deps = ["//base:result"],
)

cc_library(
    name = "numpy",
    srcs = ["numpy.cc"],
    hdrs = ["numpy.h"],
    linkopts = ["-lzip"],
    deps = [
        "//base:tensor",
        "//base:text",
        "@env//:grpc",  # For Abseil.
    ],
)

cc_library(
    name = "safetensors",
    srcs = [
        "float8.cc",
        "float8.h",
        "safetensors.cc",
    ],
    hdrs = ["safetensors.h"],
    deps = [
        ":file",
        ":json_depth",
        "//base:host_memory",
        "//base:tensor",
        "//base:text",
        "@env//:json",
    ],
)

cc_test(
    name = "safetensors_test",
    srcs = ["safetensors_test.cc"],
    deps = [
        ":safetensors",
        "@env//:gtest",
    ],
)

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "descriptor",
    hdrs = ["descriptor.h"],
)

cc_library(
    name = "file",
    srcs = ["file.cc"],
    hdrs = ["file.h"],
    deps = [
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

package(
    default_testonly = True,
    default_visibility = ["//visibility:public"],
)

cc_library(
    name = "backends",
    srcs = ["backends.cc"],
    hdrs = ["backends.h"],
    deps = [
        ":value_of",
        "//kernels/cpu",
        "//kernels/cuda",
        "//kernels/cuda:planner",
        "//kernels/reference:backend",
        "@env//:gtest",
    ],
)

cc_library(
    name = "formats",
    srcs = ["formats.cc"],
    hdrs = [
        "formats.h",
        "libxsmm_cases.h",
    ],
    deps = [
        ":problem",
        ":value_of",
        "//kernels:layout",
    ],
)

cc_library(
    name = "problem",
    srcs = ["problem.cc"],
    hdrs = ["problem.h"],
    deps = [
        "//base:result",
        "//kernels:accuracy",
        "//kernels:packing",
        "//kernels/reference",
    ],
)

cc_library(
    name = "runner",
    srcs = ["runner.cc"],
    hdrs = ["runner.h"],
    deps = [
        ":problem",
        "//kernels:stack",
    ],
)

cc_library(
    name = "value_of",
    hdrs = ["value_of.h"],
    deps = ["//base:result"],
)

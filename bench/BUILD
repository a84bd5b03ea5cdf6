cc_binary(
    name = "bench",
    testonly = True,
    srcs = [
        "gpu.cc",
        "gpu.h",
        "main.cc",
        "peers.cc",
        "peers.h",
    ],
    deps = [
        ":flags",
        ":report",
        "//files:file",
        "//kernels/cuda",
        "//kernels/cuda:context",
        "//kernels/cuda:planner",
        "//kernels/cudnn:rnn",
        "//kernels/testing:runner",
    ],
)

cc_library(
    name = "flags",
    testonly = True,
    hdrs = ["flags.h"],
    visibility = [":__subpackages__"],
    deps = [
        ":report",
        "@env//:cli11",
    ],
)

cc_library(
    name = "report",
    testonly = True,
    srcs = [
        "report.cc",
        "shapes.cc",
    ],
    hdrs = [
        "report.h",
        "shapes.h",
    ],
    visibility = [":__subpackages__"],
    deps = [
        "//base:text",
        "//kernels:accuracy",
        "//kernels/testing:problem",
    ],
)

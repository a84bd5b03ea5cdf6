cc_library(
    name = "cpu",
    srcs = [
        "backend.cc",
        "backward.cc",
        "forward.cc",
        "lone_sequence.cc",
        "lone_sequence.h",
        "passes.h",
        "team.cc",
        "team.h",
        "weights.cc",
        "weights.h",
    ],
    hdrs = ["backend.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":instruction_set",
        ":learning",
        ":processors",
        ":workers",
        "//base:host_memory",
        "//kernels:backend",
        "//kernels:layer_packer",
        "@env//:dnnl",
    ],
)

cc_library(
    name = "learning",
    srcs = ["learning.cc"],
    hdrs = ["learning.h"],
    copts = [
        "-O3",
        "-fno-math-errno",
    ],
    deps = ["//kernels:matrix"],
)

cc_library(
    name = "instruction_set",
    srcs = ["instruction_set.cc"],
    hdrs = ["instruction_set.h"],
    textual_hdrs = [
        "activations-inl.h",
        "cells-inl.h",
        "instruction_set.cc",
        "product-inl.h",
        "quantize-inl.h",
        "vectors-inl.h",
    ],
    deps = [
        ":panels",
        "//kernels:spec",
        "@env//:hwy",
    ],
)

cc_library(
    name = "panels",
    srcs = ["panels.cc"],
    hdrs = ["panels.h"],
    deps = [
        "//base:divide",
        "//kernels:matrix",
        "@env//:hwy",
    ],
)

cc_library(
    name = "processors",
    srcs = [
        "cgroup.cc",
        "processors.cc",
    ],
    hdrs = [
        "cgroup.h",
        "processors.h",
    ],
    visibility = ["//visibility:public"],
)

cc_library(
    name = "workers",
    srcs = ["workers.cc"],
    hdrs = ["workers.h"],
    visibility = ["//kernels:__subpackages__"],
    deps = [
        ":panels",
        "//base:spin",
        "@env//:hwy",
    ],
)

cc_test(
    name = "backend_test",
    srcs = ["backend_test.cc"],
    tags = ["threads"],
    deps = [
        ":cpu",
        "//kernels/testing:runner",
        "//kernels/testing:value_of",
        "@env//:gtest",
    ],
)

cc_test(
    name = "instruction_set_test",
    srcs = ["instruction_set_test.cc"],
    deps = [
        ":instruction_set",
        "@env//:gtest",
    ],
)

cc_test(
    name = "processors_test",
    srcs = ["processors_test.cc"],
    deps = [
        ":processors",
        "@env//:gtest",
    ],
)

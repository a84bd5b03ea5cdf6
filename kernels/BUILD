# The mathematics. It is usable alone, and links no gRPC, Protobuf or Abseil.

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "accuracy",
    hdrs = ["accuracy.h"],
    deps = ["//base:dtype"],
)

cc_library(
    name = "backend",
    srcs = ["backend.cc"],
    hdrs = [
        "backend.h",
        "fused_step.h",
        "layer.h",
    ],
    deps = [
        ":host_arena",
        ":matrix",
        ":packing",
        ":pool",
        ":spec",
    ],
)

cc_library(
    name = "formatted_layer",
    srcs = ["formatted_layer.cc"],
    hdrs = ["formatted_layer.h"],
    deps = [
        ":layout",
        ":stack",
    ],
)

cc_library(
    name = "host_arena",
    srcs = ["host_arena.cc"],
    hdrs = ["host_arena.h"],
)

cc_test(
    name = "host_arena_test",
    srcs = ["host_arena_test.cc"],
    deps = [
        ":host_arena",
        "@env//:gtest",
    ],
)

cc_library(
    name = "layout",
    srcs = ["layout.cc"],
    hdrs = ["layout.h"],
    deps = [
        ":spec",
        "//base:result",
    ],
)

cc_library(
    name = "matrix",
    hdrs = [
        "learning.h",
        "matrix.h",
        "step_arguments.h",
    ],
    deps = [
        ":random",
        "//base:dtype",
    ],
)

cc_library(
    name = "random",
    hdrs = ["random.h"],
)

cc_library(
    name = "packing",
    srcs = ["packing.cc"],
    hdrs = ["packing.h"],
)

cc_library(
    name = "pool",
    srcs = ["pool.cc"],
    hdrs = ["pool.h"],
    deps = ["//base:result"],
)

cc_library(
    name = "projected_layer",
    srcs = ["projected_layer.cc"],
    hdrs = ["projected_layer.h"],
    deps = [":backend"],
)

cc_library(
    name = "layer_packer",
    hdrs = ["layer_packer.h"],
    deps = [
        ":backend",
        ":resumable",
    ],
)

cc_library(
    name = "resumable",
    hdrs = [
        "resumable.h",
        "turn.h",
    ],
)

cc_library(
    name = "spec",
    srcs = ["spec.cc"],
    hdrs = ["spec.h"],
    deps = ["//base:dtype"],
)

cc_library(
    name = "stack",
    srcs = ["stack.cc"],
    hdrs = ["stack.h"],
    deps = [
        ":backend",
        ":layer_packer",
        ":resumable",
    ],
)

cc_test(
    name = "conformance_test",
    srcs = ["conformance_test.cc"],
    shard_count = 2,
    visibility = ["//:__pkg__"],
    deps = [
        ":accuracy",
        "//kernels/testing:backends",
        "//kernels/testing:runner",
    ],
)

cc_test(
    name = "layout_test",
    srcs = ["layout_test.cc"],
    deps = [
        ":formatted_layer",
        "//kernels/cpu",
        "//kernels/testing:value_of",
        "@env//:gtest",
    ],
)

cc_test(
    name = "matrix_test",
    srcs = ["matrix_test.cc"],
    deps = [
        ":formatted_layer",
        "//kernels/cpu",
        "//kernels/testing:formats",
        "@env//:gtest",
    ],
)

cc_test(
    name = "packing_test",
    srcs = ["packing_test.cc"],
    deps = [
        ":packing",
        "@env//:gtest",
    ],
)

cc_test(
    name = "pool_test",
    srcs = ["pool_test.cc"],
    deps = [
        ":pool",
        "@env//:gtest",
    ],
)

cc_test(
    name = "learning_test",
    srcs = ["learning_test.cc"],
    visibility = ["//:__pkg__"],
    deps = [
        ":accuracy",
        "//kernels/testing:backends",
    ],
)

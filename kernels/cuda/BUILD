load("@env//:variant.bzl", "HAS_CUDA")
load("//bazel:cuda.bzl", "NEEDS_CUDA", "cuda_library")

cc_library(
    name = "cuda",
    srcs = ["backend.cc" if HAS_CUDA else "absent.cc"],
    hdrs = ["backend.h"],
    implementation_deps = [
        ":layer",
        "//base:driver",
        "//kernels:projected_layer",
        "//kernels/cudnn:layer",
    ] if HAS_CUDA else [],
    visibility = ["//visibility:public"],
    deps = [":options"],
)

cc_library(
    name = "context",
    srcs = [
        "blas.cc",
        "context.cc",
        "graph.cc",
        "split_product.cc",
    ],
    hdrs = [
        "blas.h",
        "check.h",
        "configuration.h",
        "context.h",
        "graph.h",
        "split_product.h",
    ],
    target_compatible_with = NEEDS_CUDA,
    visibility = [
        "//bench:__pkg__",
        "//engine/cuda:__pkg__",
        "//kernels:__subpackages__",
    ],
    deps = [
        ":operations",
        "//base:library",
        "//kernels:backend",
        "//kernels/cpu:processors",
        "//kernels/cpu:workers",
    ],
)

cc_library(
    name = "layer",
    srcs = [
        "fused_step.cc",
        "int8_layer.cc",
        "launcher.cc",
        "layer.cc",
        "tiled_launch.cc",
        "weights.cc",
        "weights.h",
    ],
    hdrs = [
        "fused_step.h",
        "int8_layer.h",
        "launcher.h",
        "layer.h",
        "tiled_launch.h",
    ],
    deps = [
        ":context",
        ":options",
        ":planner",
        ":recurrence",
        ":stages",
        ":tiled",
        "//base:library",
    ],
)

cc_library(
    name = "options",
    hdrs = ["backend.h"],
    deps = ["//kernels:backend"],
)

cc_library(
    name = "geometry",
    hdrs = [
        "geometry.h",
        "tiling.h",
    ],
    deps = ["//kernels:spec"],
)

cc_library(
    name = "planner",
    srcs = [
        "planner.cc",
        "tiled_plans.cc",
        "tiled_plans.h",
    ],
    hdrs = ["planner.h"],
    visibility = [
        "//bench:__pkg__",
        "//kernels/testing:__pkg__",
    ],
    deps = [
        ":geometry",
        "//base:divide",
        "//base:result",
    ],
)

cuda_library(
    name = "recurrence",
    srcs = [
        "persistent.cu",
        "single.cu",
        "solo.cu",
        "stepwise.cu",
    ],
    hdrs = ["recurrence.h"],
    device_hdrs = [
        "cells.cuh",
        "exchange.cuh",
        "mailbox.cuh",
        "passes.cuh",
        "products.cuh",
        "ptx.cuh",
    ],
    deps = [
        ":geometry",
        "//base:result",
    ],
)

cuda_library(
    name = "tiled",
    srcs = [
        "quantize.cu",
        "tiled.cu",
    ],
    hdrs = ["tiled.h"],
    device_hdrs = [
        "backward_tile.cuh",
        "cells.cuh",
        "forward_tile.cuh",
        "groups.cuh",
        "passes.cuh",
        "ptx.cuh",
        "ring.cuh",
        "rows.cuh",
        "tile_sums.cuh",
        "wgmma.cuh",
    ],
    deps = [
        ":recurrence",
        "//kernels:matrix",
    ],
)

cuda_library(
    name = "stages",
    srcs = ["stages.cu"],
    hdrs = ["stages.h"],
    device_hdrs = [
        "cells.cuh",
        "ptx.cuh",
        "rows.cuh",
        "stage_tiles.cuh",
    ],
    deps = [
        ":geometry",
        "//kernels:matrix",
    ],
)

cuda_library(
    name = "operations",
    srcs = [
        "learning.cu",
        "operations.cu",
    ],
    hdrs = ["operations.h"],
    device_hdrs = [
        "groups.cuh",
        "rows.cuh",
    ],
    deps = ["//kernels:matrix"],
)

cc_test(
    name = "layer_test",
    srcs = [
        "layer_test.cc",
        "split_product_test.cc",
    ],
    visibility = ["//:__pkg__"],
    deps = [
        ":cuda",
        ":planner",
        "//kernels:accuracy",
        "//kernels/testing:backends",
        "//kernels/testing:runner",
    ],
)

cc_test(
    name = "planner_test",
    srcs = ["planner_test.cc"],
    deps = [
        ":planner",
        "@env//:gtest",
    ],
)

cc_library(
    name = "wgmma",
    hdrs = [
        "ptx.cuh",
        "wgmma.cuh",
    ],
    visibility = ["//engine/cuda:__pkg__"],
)

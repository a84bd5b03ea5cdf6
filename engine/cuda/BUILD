load("@env//:variant.bzl", "HAS_CUDA")
load("//bazel:cuda.bzl", "NEEDS_CUDA", "cuda_library")

cc_library(
    name = "cuda",
    srcs = [
        "product_choice.cc",
        "product_choice.h",
        "program.cc",
    ] if HAS_CUDA else ["absent.cc"],
    hdrs = ["compile.h"],
    visibility = ["//engine:__pkg__"],
    deps = ["//engine:interface"] + ([
        ":code",
        ":product",
        "//kernels/cuda:context",
    ] if HAS_CUDA else []),
)

cc_library(
    name = "code",
    srcs = [
        "code.cc",
        "nvrtc.cc",
        "partition.cc",
        "prelude.h",
        "writer.cc",
        "writer_products.cc",
        "writer_scans.cc",
    ],
    hdrs = [
        "code.h",
        "constants.h",
        "nvrtc.h",
        "partition.h",
        "writer.h",
    ],
    target_compatible_with = NEEDS_CUDA,
    deps = [
        ":product",
        "//base:divide",
        "//base:host_memory",
        "//base:library",
        "//engine:interface",
        "@env//:cudart",
    ],
)

cuda_library(
    name = "product",
    srcs = [
        "hopper_product.cu",
        "product.cu",
    ],
    hdrs = [
        "hopper_product.h",
        "product.h",
    ],
    device_hdrs = ["product_parts.cuh"],
    deps = [
        "//graph",
        "//kernels/cuda:wgmma",
    ],
)

cc_test(
    name = "code_test",
    srcs = ["code_test.cc"],
    deps = [
        ":code",
        "//engine:random_graph",
        "//graph:passes",
        "//kernels/testing:value_of",
        "@env//:gtest",
    ],
)

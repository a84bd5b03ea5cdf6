load("@env//:variant.bzl", "HAS_CUDA")
load("//bazel:cuda.bzl", "NEEDS_CUDA", "cuda_library")

cc_library(
    name = "cuda",
    srcs = ["program.cc" if HAS_CUDA else "absent.cc"],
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
        "//base:library",
        "//engine:interface",
        "@env//:cudart",
    ],
)

cuda_library(
    name = "product",
    srcs = ["product.cu"],
    hdrs = ["product.h"],
    deps = ["//graph"],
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

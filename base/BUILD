load("//bazel:variants.bzl", "variants_header")

package(default_visibility = ["//visibility:public"])

# For a program, which then counts all that it allocates.
cc_library(
    name = "counted_new",
    srcs = ["counted_new.cc"],
    deps = [
        ":host_memory",
        ":kept_blocks",
    ],
    alwayslink = True,
)

cc_library(
    name = "divide",
    hdrs = ["divide.h"],
)

cc_library(
    name = "driver",
    srcs = ["driver.cc"],
    hdrs = ["driver.h"],
    deps = [
        ":library",
        ":result",
        ":version",
    ],
)

cc_library(
    name = "dtype",
    srcs = ["dtype.cc"],
    hdrs = ["dtype.h"],
    deps = ["@env//:hwy"],
)

cc_library(
    name = "host_memory",
    srcs = ["host_memory.cc"],
    hdrs = ["host_memory.h"],
    implementation_deps = [
        ":kept_blocks",
        ":shard",
    ],
    deps = [":result"],
)

cc_library(
    name = "kept_blocks",
    srcs = ["kept_blocks.cc"],
    hdrs = ["kept_blocks.h"],
)

cc_library(
    name = "library",
    srcs = ["library.cc"],
    hdrs = ["library.h"],
    linkopts = ["-ldl"],
    deps = [":result"],
)

cc_library(
    name = "prefetch",
    hdrs = ["prefetch.h"],
)

cc_library(
    name = "result",
    srcs = ["format.cc"],
    hdrs = [
        "format.h",
        "result.h",
    ],
)

cc_library(
    name = "spin",
    hdrs = ["spin.h"],
    deps = ["@env//:hwy"],
)

cc_library(
    name = "tensor",
    srcs = ["tensor.cc"],
    hdrs = ["tensor.h"],
    deps = [
        ":dtype",
        ":result",
        ":text",
    ],
)

cc_library(
    name = "model_name",
    hdrs = ["model_name.h"],
)

cc_library(
    name = "shard",
    hdrs = ["shard.h"],
)

cc_library(
    name = "percent",
    hdrs = ["percent.h"],
)

cc_library(
    name = "text",
    srcs = ["text.cc"],
    hdrs = ["text.h"],
    deps = ["@env//:json"],
)

variants_header(
    name = "variants",
    out = "variants.h",
)

cc_library(
    name = "version",
    srcs = [
        "variants.h",
        "version.cc",
    ],
    hdrs = ["version.h"],
    deps = [":result"],
)

cc_test(
    name = "host_memory_test",
    srcs = ["host_memory_test.cc"],
    deps = [
        ":counted_new",
        "@env//:gtest",
    ],
)

cc_test(
    name = "kept_blocks_test",
    srcs = ["kept_blocks_test.cc"],
    deps = [
        ":kept_blocks",
        "@env//:gtest",
    ],
)

cc_test(
    name = "tensor_test",
    srcs = ["tensor_test.cc"],
    deps = [
        ":tensor",
        "@env//:gtest",
    ],
)

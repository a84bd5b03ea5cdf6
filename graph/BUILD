package(default_visibility = ["//visibility:public"])

cc_library(
    name = "graph",
    srcs = [
        "builder.cc",
        "builder_loops.cc",
        "builder_sums.cc",
        "graph.cc",
        "interpreter.cc",
        "layout.cc",
        "ports.cc",
        "scalar.cc",
    ],
    hdrs = [
        "builder.h",
        "graph.h",
        "interpreter.h",
        "layout.h",
        "ports.h",
        "scalar.h",
    ],
    deps = [
        "//base:tensor",
        "//base:text",
        "//kernels:random",
        "//kernels:spec",
    ],
)

cc_library(
    name = "passes",
    srcs = [
        "batch.cc",
        "carry.cc",
        "cycles.cc",
        "cycles.h",
        "draft.cc",
        "draft.h",
        "expand.cc",
        "fuse.cc",
        "lift.cc",
        "pieces.cc",
        "pieces.h",
        "schedule.cc",
        "simplify.cc",
    ],
    hdrs = [
        "passes.h",
        "schedule.h",
    ],
    deps = [":graph"],
)

cc_test(
    name = "graph_test",
    srcs = [
        "layout_test.cc",
        "passes_test.cc",
    ],
    deps = [
        ":passes",
        "//kernels/testing:value_of",
        "@env//:gtest",
    ],
)

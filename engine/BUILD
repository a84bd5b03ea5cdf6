cc_library(
    name = "plan",
    srcs = [
        "arena.cc",
        "plan.cc",
        "planner.cc",
        "step_list.cc",
        "step_list.h",
    ],
    hdrs = [
        "arena.h",
        "plan.h",
        "program.h",
    ],
    visibility = [":__subpackages__"],
    deps = [
        "//graph",
        "//kernels:backend",
        "//kernels:resumable",
    ],
)

cc_library(
    name = "interface",
    srcs = ["state_table.cc"],
    hdrs = [
        "executable.h",
        "state_table.h",
    ],
    visibility = [
        ":__subpackages__",
        "//server/model/stack:__pkg__",
    ],
    deps = [":plan"],
)

cc_library(
    name = "back_ends",
    srcs = ["back_ends.cc"],
    hdrs = ["back_ends.h"],
    visibility = [":__subpackages__"],
    deps = [
        ":interface",
        "//engine/cpu",
        "//engine/cuda",
    ],
)

cc_library(
    name = "engine",
    srcs = [
        "compile.cc",
        "compiled.h",
        "executable.cc",
        "execution.cc",
        "execution.h",
        "stages.cc",
        "stages.h",
    ],
    hdrs = ["faults.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":back_ends",
        "//graph:passes",
        "//kernels:stack",
    ],
)

cc_library(
    name = "random_graph",
    testonly = True,
    srcs = [
        "random_graph.cc",
        "random_scans.cc",
    ],
    hdrs = ["random_graph.h"],
    visibility = [":__subpackages__"],
    deps = ["//graph"],
)

cc_test(
    name = "executable_test",
    srcs = ["executable_test.cc"],
    visibility = ["//:__pkg__"],
    deps = [
        ":engine",
        ":random_graph",
        "//kernels/testing:backends",
    ],
)

cc_test(
    name = "state_table_test",
    srcs = ["state_table_test.cc"],
    deps = [
        ":interface",
        "//kernels/cpu",
        "@env//:gtest",
    ],
)

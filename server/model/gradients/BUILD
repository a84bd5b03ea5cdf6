cc_library(
    name = "graph_pass",
    srcs = ["graph_pass.cc"],
    hdrs = ["graph_pass.h"],
    visibility = [
        "//server:__subpackages__",
    ],
    deps = ["//server/model:call"],
)

cc_library(
    name = "runner",
    srcs = [
        "flat_layout.cc",
        "gradient_runner.cc",
        "pass_graph.cc",
        "passes.cc",
    ],
    hdrs = [
        "flat_layout.h",
        "gradient_runner.h",
        "pass_graph.h",
        "passes.h",
    ],
    visibility = [
        "//server/model:__subpackages__",
        "//server/runtime:__pkg__",
    ],
    deps = [
        ":graph_pass",
        "//engine/tasks",
        "//server/model/graph:step_graph",
    ],
)

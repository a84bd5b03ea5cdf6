cc_library(
    name = "step_graph",
    srcs = ["step_graph.cc"],
    hdrs = ["step_graph.h"],
    visibility = ["//server:__subpackages__"],
    deps = [
        "//graph",
        "//server/model",
    ],
)

cc_library(
    name = "runner",
    srcs = [
        "graph_runner.cc",
        "shape_cache.cc",
        "shape_cache.h",
    ],
    hdrs = ["graph_runner.h"],
    visibility = ["//server/model:__pkg__"],
    deps = [
        ":step_graph",
        "//engine",
        "//server/model:call",
        "//server/model/fallback:runner",
    ],
)

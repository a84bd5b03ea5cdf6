cc_library(
    name = "log",
    srcs = ["log.cc"],
    hdrs = ["log.h"],
    visibility = ["//server:__pkg__"],
    deps = [
        "//base:result",
        "//base:text",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "metrics",
    srcs = [
        "metrics.cc",
        "model_series.cc",
        "model_series.h",
    ],
    hdrs = ["metrics.h"],
    visibility = [
        "//server:__pkg__",
        "//server/rpc:__pkg__",
    ],
    deps = [
        "//base:result",
        "//base:shard",
        "//base:text",
        "//base:version",
        "@env//:prometheus",
    ],
)

cc_library(
    name = "histogram",
    hdrs = ["histogram.h"],
)

cc_library(
    name = "load",
    srcs = [
        "caller.cc",
        "caller.h",
        "load.cc",
        "tally.cc",
        "tally.h",
    ],
    hdrs = ["load.h"],
    visibility = [
        "//bench:__subpackages__",
        "//client/cli:__pkg__",
    ],
    deps = [
        ":histogram",
        "//client/cpp:client",
    ],
)

cc_test(
    name = "load_test",
    srcs = [
        "histogram_test.cc",
        "load_test.cc",
    ],
    deps = [
        ":histogram",
        ":load",
        "@env//:gtest",
    ],
)

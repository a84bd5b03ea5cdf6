cc_library(
    name = "training",
    srcs = [
        "trainer.cc",
        "trainers.cc",
    ],
    hdrs = [
        "trainer.h",
        "trainers.h",
    ],
    visibility = [
        "//server:__pkg__",
        "//server/rpc:__pkg__",
    ],
    deps = [
        "//server/model/training:runner",
        "//server/runtime",
    ],
)

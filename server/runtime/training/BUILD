cc_library(
    name = "training",
    srcs = [
        "step_call.cc",
        "trainer.cc",
        "trainers.cc",
    ],
    hdrs = [
        "step_call.h",
        "trainer.h",
        "trainers.h",
    ],
    visibility = [
        "//bench/models:__pkg__",
        "//server:__pkg__",
        "//server/rpc:__pkg__",
    ],
    deps = [
        "//server/model/training:runner",
        "//server/runtime",
    ],
)

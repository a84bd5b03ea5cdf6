cc_library(
    name = "training",
    srcs = ["optimizer.cc"],
    hdrs = [
        "optimizer.h",
        "trainer_state.h",
    ],
    visibility = ["//server:__subpackages__"],
    deps = ["//server/model"],
)

cc_library(
    name = "runner",
    srcs = [
        "flat_parameters.cc",
        "graph_trainer.cc",
        "loss.cc",
        "stack_trainer.cc",
        "training_runner.cc",
    ],
    hdrs = [
        "flat_parameters.h",
        "loss.h",
        "training_runner.h",
    ],
    visibility = ["//server/runtime:__subpackages__"],
    deps = [
        ":training",
        "//server/model/gradients:runner",
        "//server/model/stack",
    ],
)

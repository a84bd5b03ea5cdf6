cc_library(
    name = "stack",
    srcs = [
        "batch.cc",
        "batch_states.cc",
        "dense.cc",
        "live_steps.cc",
        "network.cc",
        "stack_runner.cc",
    ],
    hdrs = [
        "batch.h",
        "batch_states.h",
        "dense.h",
        "live_steps.h",
        "network.h",
        "stack_runner.h",
    ],
    visibility = [
        "//server/model:__subpackages__",
    ],
    deps = [
        "//engine:interface",
        "//kernels:accuracy",
        "//kernels:resumable",
        "//kernels:stack",
        "//server/model:call",
    ],
)

cc_test(
    name = "stack_runner_test",
    srcs = [
        "one_step_test.cc",
        "stack_runner_test.cc",
    ],
    visibility = ["//:__pkg__"],
    deps = [
        ":stack",
        "//kernels/testing:backends",
        "//server/model:testing",
    ],
)

cc_library(
    name = "stack",
    srcs = [
        "batch.cc",
        "dense.cc",
        "network.cc",
        "stack_runner.cc",
        "state_store.cc",
    ],
    hdrs = [
        "batch.h",
        "dense.h",
        "network.h",
        "stack_runner.h",
        "state_store.h",
    ],
    visibility = [
        "//server/model:__subpackages__",
    ],
    deps = [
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

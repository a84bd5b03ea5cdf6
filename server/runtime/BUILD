cc_library(
    name = "device",
    srcs = [
        "backlog.cc",
        "batcher.cc",
        "device.cc",
        "lanes.cc",
        "loaded_model.cc",
        "preparer.cc",
        "queue_bytes.cc",
        "replies.cc",
        "replies.h",
        "reply_pool.cc",
        "running_batch.cc",
    ],
    hdrs = [
        "backlog.h",
        "batcher.h",
        "cost_estimate.h",
        "device.h",
        "job.h",
        "lanes.h",
        "loaded_model.h",
        "preparer.h",
        "queue_bytes.h",
        "quotas.h",
        "reply_pool.h",
        "running_batch.h",
    ],
    deps = [
        "//base:spin",
        "//kernels:backend",
        "//server/model:call",
    ],
)

cc_library(
    name = "runtime",
    srcs = [
        "devices.cc",
        "handles.cc",
        "runtime.cc",
        "shares.cc",
        "tapes.cc",
        "watchdog.cc",
    ],
    hdrs = [
        "devices.h",
        "handles.h",
        "runtime.h",
        "shares.h",
        "tapes.h",
        "watchdog.h",
    ],
    visibility = [
        "//server:__pkg__",
        "//server/rpc:__subpackages__",
        "//server/runtime:__subpackages__",
    ],
    deps = [
        ":device",
        "//base:model_name",
        "//base:text",
        "//kernels/cpu",
        "//kernels/cuda",
        "//server/model:runners",
        "//server/model/gradients:graph_pass",
        "//server/model/gradients:runner",
    ],
)

cc_library(
    name = "testing",
    testonly = True,
    srcs = ["testing.cc"],
    hdrs = ["testing.h"],
    visibility = ["//server/runtime:__subpackages__"],
    deps = [
        ":runtime",
        "//kernels/testing:backends",
        "//server/model:testing",
    ],
)

cc_test(
    name = "device_test",
    srcs = [
        "backlog_test.cc",
        "device_test.cc",
        "lanes_test.cc",
        "queue_bytes_test.cc",
        "reply_pool_test.cc",
    ],
    tags = ["threads"],
    deps = [
        ":testing",
        "//kernels/cpu",
    ],
)

cc_test(
    name = "runtime_test",
    srcs = [
        "runtime_test.cc",
        "shares_test.cc",
        "tapes_test.cc",
    ],
    tags = ["threads"],
    visibility = ["//:__pkg__"],
    deps = [":testing"],
)

cc_library(
    name = "tasks",
    srcs = [
        "compile.cc",
        "device_tensor.cc",
        "operations.cc",
        "operations.h",
        "recurrence.cc",
        "run.cc",
    ],
    hdrs = [
        "compile.h",
        "device_tensor.h",
        "recurrence.h",
        "run.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//engine:back_ends",
        "//graph/gradients",
        "//kernels:stack",
    ],
)

cc_test(
    name = "gradients_test",
    srcs = ["gradients_test.cc"],
    visibility = ["//:__pkg__"],
    deps = [
        ":tasks",
        "//engine:random_graph",
        "//kernels/testing:backends",
    ],
)

cc_library(
    name = "gradients",
    srcs = [
        "adjoint.cc",
        "backward.cc",
        "flow.cc",
        "lower.cc",
        "map_rules.cc",
        "rules.cc",
        "rules.h",
        "tasks.cc",
    ],
    hdrs = [
        "adjoint.h",
        "backward.h",
        "flow.h",
        "lower.h",
        "tasks.h",
    ],
    visibility = ["//visibility:public"],
    deps = ["//graph:passes"],
)

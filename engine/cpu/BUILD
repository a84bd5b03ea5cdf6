cc_library(
    name = "cpu",
    srcs = [
        "compile.cc",
        "routine.cc",
        "routine.h",
        "steps.cc",
        "steps.h",
    ],
    hdrs = ["compile.h"],
    textual_hdrs = [
        "arithmetic-inl.h",
        "memory-inl.h",
        "products-inl.h",
        "steps.cc",
    ],
    visibility = ["//engine:__pkg__"],
    deps = [
        "//engine:plan",
        "//kernels/cpu",
    ],
)

cc_library(
    name = "cuda",
    srcs = ["absent.cc"],
    hdrs = ["compile.h"],
    visibility = ["//engine:__pkg__"],
    deps = ["//engine:interface"],
)

cc_library(
    name = "inference",
    srcs = [
        "descriptions.cc",
        "descriptions.h",
        "inference.cc",
        "service.cc",
        "shared_memory.cc",
        "shared_memory.h",
    ],
    hdrs = [
        "inference.h",
        "service.h",
    ],
    visibility = [
        "//fuzz:__pkg__",
        "//server/rpc:__pkg__",
    ],
    deps = [
        "//base:version",
        "//proto:inference",
        "//proto:inference_types",
        "//server/rpc:common",
        "//server/runtime/streams",
    ],
)

cc_library(
    name = "inference",
    srcs = [
        "descriptions.cc",
        "inference.cc",
        "membership.cc",
        "membership.h",
        "service.cc",
        "shared_memory.cc",
        "triton_tensors.cc",
        "triton_tensors.h",
    ],
    hdrs = [
        "descriptions.h",
        "inference.h",
        "service.h",
        "shared_memory.h",
    ],
    visibility = [
        "//fuzz:__pkg__",
        "//server/rpc:__subpackages__",
    ],
    deps = [
        "//base:version",
        "//proto:inference",
        "//proto:inference_types",
        "//server/rpc:common",
        "//server/runtime/streams",
    ],
)

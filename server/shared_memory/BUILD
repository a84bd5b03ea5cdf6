cc_library(
    name = "shared_memory",
    srcs = [
        "added_pages.cc",
        "blocks.cc",
        "regions.cc",
        "shared_object.cc",
    ],
    hdrs = [
        "added_pages.h",
        "blocks.h",
        "regions.h",
        "shared_object.h",
    ],
    visibility = [
        "//server:__pkg__",
        "//server/rpc:__subpackages__",
    ],
    deps = [
        "//base:host_memory",
        "//base:text",
        "//files:descriptor",
    ],
)

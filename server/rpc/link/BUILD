cc_library(
    name = "link",
    srcs = [
        "linked_stream.cc",
        "linked_stream.h",
        "links.cc",
        "stream_link.cc",
        "stream_link.h",
        "tickets.cc",
    ],
    hdrs = [
        "links.h",
        "tickets.h",
    ],
    visibility = [
        "//server:__pkg__",
        "//server/rpc:__pkg__",
    ],
    deps = [
        "//proto:rondo",
        "//proto/link",
        "//server/rpc:common",
        "//server/rpc:stream_wire",
    ],
)

cc_test(
    name = "tickets_test",
    srcs = ["tickets_test.cc"],
    deps = [
        ":link",
        "@env//:gtest",
    ],
)

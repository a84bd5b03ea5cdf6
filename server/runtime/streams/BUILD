cc_library(
    name = "streams",
    srcs = [
        "message.cc",
        "pending_message.cc",
        "sequences.cc",
        "stream.cc",
        "streams.cc",
    ],
    hdrs = [
        "message.h",
        "pending_message.h",
        "sequences.h",
        "stream.h",
        "streams.h",
    ],
    visibility = [
        "//server:__pkg__",
        "//server/rpc:__pkg__",
    ],
    deps = [
        "//base:text",
        "//server/runtime",
    ],
)

cc_test(
    name = "streams_test",
    srcs = [
        "pending_message_test.cc",
        "random_test.cc",
        "stream_test.cc",
        "testing.cc",
        "testing.h",
    ],
    tags = ["threads"],
    visibility = ["//:__pkg__"],
    deps = [
        ":streams",
        "//server/runtime:testing",
    ],
)

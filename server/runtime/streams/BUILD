cc_library(
    name = "streams",
    srcs = [
        "device_choice.cc",
        "device_choice.h",
        "duplex_call.cc",
        "frames.cc",
        "imported_versions.cc",
        "joined_calls.cc",
        "joined_tensors.cc",
        "message.cc",
        "pending_message.cc",
        "pending_reply.cc",
        "sequence_queues.cc",
        "sequences.cc",
        "stream.cc",
        "streams.cc",
    ],
    hdrs = [
        "duplex_call.h",
        "frames.h",
        "imported_versions.h",
        "joined_calls.h",
        "joined_tensors.h",
        "message.h",
        "pending_message.h",
        "sequence_queues.h",
        "sequences.h",
        "stream.h",
        "streams.h",
    ],
    visibility = [
        "//server:__pkg__",
        "//server/rpc:__subpackages__",
    ],
    deps = [
        "//base:prefetch",
        "//base:text",
        "//server/model:runners",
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

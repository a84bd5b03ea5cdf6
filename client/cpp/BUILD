cc_library(
    name = "client",
    srcs = [
        "client.cc",
        "connections.cc",
        "connections.h",
        "journal.cc",
        "journal.h",
        "reconnecting_call.cc",
        "reconnecting_call.h",
        "replay_log.cc",
        "replay_log.h",
        "restoration.cc",
        "restoration.h",
        "server_errors.h",
        "snapshot_fetch.cc",
        "snapshot_fetch.h",
        "stream.cc",
    ],
    hdrs = [
        "access.h",
        "client.h",
        "stream.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//base:text",
        "//proto:rondo",
        "//proto:translate",
    ],
)

cc_test(
    name = "stream_test",
    srcs = [
        "fake_server.h",
        "replay_log_test.cc",
        "stream_test.cc",
    ],
    deps = [
        ":client",
        "@env//:gtest",
    ],
)

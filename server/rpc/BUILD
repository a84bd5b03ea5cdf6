cc_library(
    name = "common",
    srcs = [
        "calls.cc",
        "unary_call.cc",
    ],
    hdrs = [
        "calls.h",
        "server_context.h",
        "unary_call.h",
    ],
    visibility = [":__subpackages__"],
    deps = [
        "//base:text",
        "//server/access:tokens",
        "//server/runtime",
        "//server/runtime/streams",
        "//server/runtime/training",
        "//server/telemetry:metrics",
        "@env//:grpc",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "listener",
    srcs = [
        "admin_service.cc",
        "admin_service.h",
        "certificates.cc",
        "explain.cc",
        "explain.h",
        "graceful_close.cc",
        "input_types.cc",
        "input_types.h",
        "listener.cc",
        "model_info.cc",
        "model_info.h",
        "open_files.cc",
        "service.cc",
        "service.h",
        "stream_reactor.cc",
        "stream_reactor.h",
        "training_service.cc",
        "training_service.h",
    ],
    hdrs = [
        "certificates.h",
        "graceful_close.h",
        "listener.h",
        "open_files.h",
    ],
    linkopts = ["-lssl"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":common",
        ":messages",
        "//proto:health",
        "//server/rpc/inference",
    ],
)

cc_library(
    name = "messages",
    srcs = ["messages.cc"],
    hdrs = ["messages.h"],
    visibility = ["//fuzz:__pkg__"],
    deps = [
        "//proto:training",
        "//proto:translate",
        "//server/runtime/streams",
        "//server/runtime/training",
    ],
)

cc_library(
    name = "common",
    srcs = [
        "calls.cc",
        "guarded_service.cc",
        "intake.cc",
        "stream_transport.cc",
        "tracing.cc",
        "unary_call.cc",
        "wire.cc",
    ],
    hdrs = [
        "calls.h",
        "guarded_service.h",
        "held_bytes.h",
        "intake.h",
        "server_context.h",
        "stream_transport.h",
        "tracing.h",
        "unary_call.h",
        "wire.h",
    ],
    visibility = [":__subpackages__"],
    deps = [
        "//base:kept_blocks",
        "//base:text",
        "//server/access:tokens",
        "//server/runtime",
        "//server/runtime/streams",
        "//server/runtime/training",
        "//server/shared_memory",
        "//server/telemetry:metrics",
        "//server/telemetry/tracing",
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
        "listen_address.cc",
        "listener.cc",
        "model_info.cc",
        "open_files.cc",
        "peer_user.cc",
        "service.cc",
        "service.h",
        "shared_tensors.cc",
        "shared_tensors.h",
        "socket_file.cc",
        "standard_services.cc",
        "standard_services.h",
        "stream_reactor.cc",
        "stream_reactor.h",
        "training_service.cc",
        "training_service.h",
    ],
    hdrs = [
        "certificates.h",
        "graceful_close.h",
        "listen_address.h",
        "listener.h",
        "model_info.h",
        "open_files.h",
        "peer_user.h",
        "socket_file.h",
    ],
    linkopts = ["-lssl"],
    visibility = [
        "//server:__pkg__",
        "//server/rpc/http:__pkg__",
    ],
    deps = [
        ":common",
        ":messages",
        ":stream_wire",
        "//files:descriptor",
        "//kernels:accuracy",
        "//proto:health",
        "//proto:reflection",
        "//server/rpc/inference",
        "//server/rpc/link",
    ],
)

cc_library(
    name = "messages",
    srcs = [
        "input_types.cc",
        "messages.cc",
    ],
    hdrs = [
        "input_types.h",
        "messages.h",
    ],
    visibility = ["//fuzz:__pkg__"],
    deps = [
        "//proto:training",
        "//proto:translate",
        "//server/runtime/training",
    ],
)

cc_library(
    name = "stream_wire",
    srcs = [
        "plain_request.cc",
        "stream_buffers.cc",
        "stream_request.cc",
        "stream_response.cc",
    ],
    hdrs = [
        "plain_request.h",
        "stream_buffers.h",
        "stream_wire.h",
    ],
    visibility = [
        ":__subpackages__",
        "//fuzz:__pkg__",
    ],
    deps = [
        ":common",
        ":messages",
        "//proto:translate",
        "//server/runtime/streams",
    ],
)

cc_test(
    name = "intake_test",
    srcs = ["intake_test.cc"],
    deps = [
        ":common",
        "@env//:gtest",
    ],
)

cc_test(
    name = "stream_wire_test",
    srcs = ["stream_wire_test.cc"],
    deps = [
        ":stream_wire",
        "@env//:gtest",
    ],
)

cc_library(
    name = "common",
    srcs = [
        "calls.cc",
        "guarded_service.cc",
        "intake.cc",
        "unary_call.cc",
        "wire.cc",
    ],
    hdrs = [
        "calls.h",
        "guarded_service.h",
        "intake.h",
        "server_context.h",
        "unary_call.h",
        "wire.h",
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
        "listener.cc",
        "model_info.cc",
        "model_info.h",
        "open_files.cc",
        "service.cc",
        "service.h",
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
        "listener.h",
        "open_files.h",
    ],
    linkopts = ["-lssl"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":common",
        ":messages",
        "//proto:health",
        "//proto:reflection",
        "//server/rpc/inference",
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
        "//server/runtime/streams",
        "//server/runtime/training",
    ],
)

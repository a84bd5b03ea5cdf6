package(default_visibility = [
    "//server:__pkg__",
    "//server/rpc:__pkg__",
])

cc_library(
    name = "tracing",
    srcs = [
        "request_tracer.cc",
        "sampler.cc",
        "slow_log.cc",
        "trace_parent.cc",
        "trace_queue.cc",
    ],
    hdrs = [
        "request_record.h",
        "request_tracer.h",
        "sampler.h",
        "slow_log.h",
        "trace_parent.h",
        "trace_queue.h",
    ],
    deps = [
        "//base:result",
        "//base:text",
        "@env//:prometheus",
        "@env//:spdlog",
    ],
)

cc_library(
    name = "otlp",
    srcs = [
        "otlp_exporter.cc",
        "otlp_spans.cc",
        "otlp_spans.h",
    ],
    hdrs = ["otlp_exporter.h"],
    implementation_deps = ["//base:percent"],
    deps = [
        ":tracing",
        "//base:version",
        "//files:file",
        "//proto:opentelemetry",
    ],
)

cc_test(
    name = "tracing_test",
    srcs = ["tracing_test.cc"],
    tags = ["threads"],
    deps = [
        ":tracing",
        "@env//:gtest",
    ],
)

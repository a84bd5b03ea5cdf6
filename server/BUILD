cc_binary(
    name = "rondo-server",
    srcs = [
        "main.cc",
        "reloader.cc",
        "reloader.h",
        "server.cc",
        "server.h",
        "storage.cc",
        "storage.h",
        "threads.cc",
        "threads.h",
        "version_search.cc",
        "version_search.h",
    ],
    visibility = ["//:__pkg__"],
    deps = [
        "//base:counted_new",
        "//base:kept_blocks",
        "//base:version",
        "//server/loader:native_model",
        "//server/loader:repository",
        "//server/loader:trained",
        "//server/rpc:listener",
        "//server/rpc/http",
        "//server/rpc/link",
        "//server/runtime",
        "//server/runtime/streams",
        "//server/shared_memory",
        "//server/telemetry:log",
        "//server/telemetry:metrics",
        "//server/telemetry/tracing",
        "//server/telemetry/tracing:otlp",
        "@env//:cli11",
        "@env//:spdlog",
    ],
)

# The server looks for it in its own folder.
cc_binary(
    name = "rondo-onnxruntime",
    visibility = ["//:__pkg__"],
    deps = ["//server/model/fallback:program"],
)

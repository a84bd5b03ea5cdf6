cc_library(
    name = "client",
    srcs = [
        "await.h",
        "call_transport.h",
        "client.cc",
        "connections.cc",
        "connections.h",
        "grpc_transport.cc",
        "grpc_transport.h",
        "journal.cc",
        "journal.h",
        "kept_requests.cc",
        "kept_requests.h",
        "pipelines.h",
        "reconnecting_call.cc",
        "reconnecting_call.h",
        "replay_log.cc",
        "replay_log.h",
        "requests.h",
        "restoration.cc",
        "restoration.h",
        "reused_bytes.h",
        "sequence.cc",
        "sequence_batch.cc",
        "sequence_batch.h",
        "sequence_batcher.cc",
        "sequence_batcher.h",
        "server_errors.h",
        "snapshot_fetch.cc",
        "snapshot_fetch.h",
        "stream.cc",
        "tensor_call.cc",
        "tensor_call.h",
        "trace_scope.cc",
        "tracks.cc",
        "tracks.h",
        "trainer.cc",
        "transports.cc",
        "transports.h",
        "unary_call.h",
    ] + glob(["link/*"]),
    hdrs = [
        "access.h",
        "client.h",
        "inputs.h",
        "sequence.h",
        "stream.h",
        "trace_scope.h",
        "trainer.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//base:model_name",
        "//base:text",
        "//proto:rondo",
        "//proto:training",
        "//proto:translate",
        "//proto/link",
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

cc_test(
    name = "sequence_test",
    srcs = [
        "fake_server.h",
        "sequence_test.cc",
    ],
    deps = [
        ":client",
        "@env//:gtest",
    ],
)

cc_test(
    name = "replicas_test",
    srcs = [
        "fake_replica.h",
        "replicas_test.cc",
    ],
    deps = [
        ":client",
        "@env//:gtest",
    ],
)

# tests/test_cpp_client.py runs it.
# The manual's first block of C++, with a variable for its address.
genrule(
    name = "quick_start",
    srcs = ["//:docs/cpp.md"],
    outs = ["quick_start.inc"],
    cmd = r"""sed -n '/^```$$/q; /^#include/d; s/"127.0.0.1:50051"/addresses/; /^```cpp/,$$ {/^```/!p}' $< >$@""",
)

cc_binary(
    name = "run_client",
    srcs = [
        "quick_start.inc",
        "run_client.cc",
    ],
    deps = [
        ":client",
        "//files:safetensors",
    ],
)

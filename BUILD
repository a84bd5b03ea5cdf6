# The programs that `./dev build` and `./dev gpu-bundle` pack.

filegroup(
    name = "programs",
    srcs = [
        "//client/cli:rondo",
        "//server:rondo-onnxruntime",
        "//server:rondo-server",
    ],
)

exports_files(["docs/cpp.md"])

test_suite(
    name = "gpu_tests",
    tests = [
        "//engine:executable_test",
        "//engine/tasks:gradients_test",
        "//kernels:conformance_test",
        "//kernels:learning_test",
        "//kernels/cuda:layer_test",
        "//server/model/stack:stack_runner_test",
        "//server/runtime:runtime_test",
        "//server/runtime/streams:streams_test",
    ],
)

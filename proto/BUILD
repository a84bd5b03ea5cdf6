load("//bazel:proto.bzl", "proto_cc_library")

package(default_visibility = [
    "//bench:__subpackages__",
    "//client:__subpackages__",
    "//server/rpc:__subpackages__",
])

proto_cc_library(
    name = "config",
    src = "rondo/v1/config.proto",
    visibility = ["//server/loader:__subpackages__"],
)

proto_cc_library(
    name = "health",
    src = "grpc/health/v1/health.proto",
)

proto_cc_library(
    name = "inference",
    src = "inference/inference.proto",
    services = True,
)

cc_library(
    name = "inference_types",
    hdrs = ["inference_types.h"],
    visibility = [
        "//bench:__subpackages__",
        "//client:__subpackages__",
        "//server:__subpackages__",
    ],
    deps = ["//base:tensor"],
)

proto_cc_library(
    name = "onnx",
    src = "onnx/onnx.proto",
    visibility = [
        "//fuzz:__pkg__",
        "//server/loader:__subpackages__",
    ],
)

proto_cc_library(
    name = "opentelemetry",
    src = "opentelemetry/trace_service.proto",
    services = True,
    visibility = ["//server/telemetry/tracing:__pkg__"],
)

proto_cc_library(
    name = "reflection",
    src = "grpc/reflection/v1/reflection.proto",
)

proto_cc_library(
    name = "rondo",
    src = "rondo/v1/rondo.proto",
    services = True,
)

proto_cc_library(
    name = "training",
    src = "rondo/v1/training.proto",
    imports = {"rondo/v1/rondo.proto": ":rondo"},
    services = True,
)

proto_cc_library(
    name = "triton",
    src = "triton/config.proto",
    visibility = ["//server/loader:__subpackages__"],
)

cc_library(
    name = "translate",
    srcs = ["translate.cc"],
    hdrs = [
        "address.h",
        "translate.h",
    ],
    deps = [
        ":rondo",
        "//base:tensor",
        "//base:text",
    ],
)

# `./dev fuzz` builds these, with clang.

cc_library(
    name = "harness",
    srcs = [
        "harness.cc",
        "mutator.cc",
    ],
    hdrs = [
        "harness.h",
        "mutator.h",
    ],
    tags = ["manual"],
    deps = [
        "//files:numpy",
        "//proto:onnx",
        "//server/loader:repository",
        "//server/rpc:messages",
        "//server/rpc:stream_wire",
        "//server/rpc/inference",
    ],
)

[
    cc_binary(
        name = source.removesuffix(".cc"),
        srcs = [source],
        linkopts = ["-fsanitize=fuzzer"],
        tags = ["manual"],
        deps = [":harness"],
    )
    for source in glob(
        ["*_fuzzer.cc"],
        exclude = ["json_fuzzer.cc"],
    )
]

cc_binary(
    name = "json_fuzzer",
    srcs = ["json_fuzzer.cc"],
    linkopts = ["-fsanitize=fuzzer"],
    tags = ["manual"],
    deps = [
        "//server/rpc/http:json",
        "@env//:json",
    ],
)

cc_binary(
    name = "bench-models",
    srcs = [
        "main.cc",
        "onnxruntime.cc",
        "rondo.cc",
        "side.h",
    ],
    deps = [
        "//engine",
        "//files:file",
        "//files:safetensors",
        "//kernels/cuda",
        "//server/loader/onnx:file",
        "//server/loader/onnx/import",
        "@env//:cli11",
        "@env//:onnxruntime",
    ],
)

cc_binary(
    name = "bench-models",
    srcs = [
        "main.cc",
        "onnxruntime.cc",
        "rondo.cc",
        "side.h",
        "trainer.cc",
    ],
    deps = [
        "//engine",
        "//files:file",
        "//files:safetensors",
        "//kernels/cuda",
        "//server/loader/onnx",
        "//server/loader/onnx:file",
        "//server/loader/onnx/import",
        "//server/runtime/training",
        "@env//:cli11",
        "@env//:onnxruntime",
    ],
)

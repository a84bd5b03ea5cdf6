cc_library(
    name = "file",
    srcs = ["file.cc"],
    hdrs = [
        "external_data.h",
        "file.h",
    ],
    visibility = [
        "//bench/models:__pkg__",
        "//server/loader:__subpackages__",
    ],
    deps = [
        "//proto:onnx",
        "//server/model",
    ],
)

cc_library(
    name = "onnx",
    srcs = [
        "chain.cc",
        "chain.h",
        "dataflow.cc",
        "dataflow.h",
        "graph_model.cc",
        "graph_model.h",
        "import.cc",
        "import.h",
        "onnx_model.cc",
        "rewrite.cc",
        "rewrite.h",
        "session.cc",
        "session.h",
        "stack_importer.cc",
        "stack_importer.h",
    ],
    hdrs = ["onnx_model.h"],
    visibility = ["//server/loader:__pkg__"],
    deps = [
        ":file",
        "//files:file",
        "//kernels:accuracy",
        "//kernels/cpu",
        "//proto:onnx",
        "//server/loader:native_model",
        "//server/model:native_engine",
        "@env//:onnxruntime",
    ],
)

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
        "gradients.cc",
        "gradients.h",
        "graph_model.cc",
        "graph_model.h",
        "graph_source.cc",
        "onnx_model.cc",
        "rewrite.cc",
        "rewrite.h",
        "signature.cc",
        "signature.h",
        "state_guess.cc",
        "state_guess.h",
        "trained_file.cc",
        "weights.cc",
        "weights.h",
        "well_known.cc",
        "well_known.h",
        "well_known_files.h",
    ],
    hdrs = [
        "graph_source.h",
        "onnx_model.h",
        "trained_file.h",
    ],
    visibility = [
        "//bench/models:__pkg__",
        "//server/loader:__subpackages__",
    ],
    deps = [
        ":file",
        "//files:file",
        "//proto:onnx",
        "//server/loader:native_model",
        "//server/loader/onnx/causal",
        "//server/loader/onnx/import",
        "//server/loader/onnx/stack",
        "//server/model:call",
        "//server/model/fallback:process",
        "//server/model/graph:step_graph",
    ],
)

cc_library(
    name = "causal",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["step_file.h"],
    ),
    hdrs = ["step_file.h"],
    # Rules run once for each node of a file, and they compile far sooner.
    copts = ["-O1"],
    visibility = ["//server/loader:__subpackages__"],
    deps = [
        "//graph",
        "//proto:onnx",
        "//server/loader:native_model",
        "//server/loader/onnx:file",
        "//server/loader/onnx/import",
        "//server/model",
    ],
)

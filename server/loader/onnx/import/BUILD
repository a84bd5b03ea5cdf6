cc_library(
    name = "import",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "emitter.h",
            "fourier.h",
            "importer.h",
            "run_cases.cc",
        ],
    ),
    hdrs = [
        "emitter.h",
        "fourier.h",
        "importer.h",
    ],
    # Rules only call the builder, and they compile far sooner.
    copts = ["-O1"],
    visibility = [
        "//bench:__subpackages__",
        "//fuzz:__pkg__",
        "//server:__subpackages__",
    ],
    deps = [
        "//graph",
        "//proto:onnx",
        "//server/loader/onnx:file",
    ],
)

cc_binary(
    name = "run_cases",
    testonly = True,
    srcs = ["run_cases.cc"],
    deps = [
        ":import",
        "//engine",
        "//files:file",
        "//files:safetensors",
        "//kernels/cpu",
        "//kernels/cuda",
        "//server/loader/onnx:file",
    ],
)

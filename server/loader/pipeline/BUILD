cc_library(
    name = "pipeline",
    srcs = [
        "framing_stages.cc",
        "model_stage.cc",
        "pipeline_model.cc",
        "plan.cc",
        "plan.h",
        "spectral_stages.cc",
        "stack_stage.cc",
        "stage.cc",
        "stage.h",
    ],
    hdrs = ["pipeline_model.h"],
    # Stages only call the builder, and they compile far sooner.
    copts = ["-O1"],
    visibility = ["//server/loader:__pkg__"],
    deps = [
        "//server/loader:native_model",
        "//server/loader/onnx/import",
        "//server/model:call",
        "//server/model/graph:step_graph",
    ],
)

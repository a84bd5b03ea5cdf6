cc_library(
    name = "model",
    srcs = [
        "bare_stack.cc",
        "differentiable.cc",
        "model.cc",
        "pipeline.cc",
        "rearrange.cc",
        "resampler.cc",
        "signature.cc",
        "triton_interface.cc",
    ],
    hdrs = [
        "bare_stack.h",
        "differentiable.h",
        "model.h",
        "pipeline.h",
        "port.h",
        "rearrange.h",
        "resampler.h",
        "signature.h",
        "triton_interface.h",
    ],
    visibility = ["//server:__subpackages__"],
    deps = [
        "//base:divide",
        "//base:tensor",
        "//base:text",
        "//kernels:matrix",
        "//kernels:spec",
    ],
)

cc_library(
    name = "call",
    srcs = [
        "audio_chunks.cc",
        "audio_layout.cc",
        "audio_progress.cc",
        "bindings.cc",
        "call.cc",
        "first_states.cc",
        "named_layout.cc",
        "snapshot.cc",
        "step_outputs.cc",
        "widths.cc",
        "widths.h",
        "xy_layout.cc",
    ],
    hdrs = [
        "audio_chunks.h",
        "audio_progress.h",
        "bindings.h",
        "call.h",
        "first_states.h",
        "remainder.h",
        "runner.h",
        "snapshot.h",
        "step_outputs.h",
    ],
    visibility = ["//server:__subpackages__"],
    deps = [
        ":model",
        "//base:host_memory",
        "//kernels:resumable",
    ],
)

cc_library(
    name = "runners",
    srcs = ["runners.cc"],
    hdrs = ["runners.h"],
    visibility = ["//server/runtime:__subpackages__"],
    deps = [
        "//server/model/fallback:runner",
        "//server/model/gradients:runner",
        "//server/model/graph:runner",
        "//server/model/stack",
    ],
)

cc_library(
    name = "testing",
    testonly = True,
    srcs = ["testing.cc"],
    hdrs = ["testing.h"],
    visibility = [
        ":__subpackages__",
        "//server/runtime:__subpackages__",
    ],
    deps = [
        ":call",
        "//kernels:accuracy",
        "//kernels/testing:problem",
    ],
)

cc_library(
    name = "folders",
    srcs = ["folders.cc"],
    hdrs = ["folders.h"],
    visibility = [":__subpackages__"],
    deps = [
        "//base:result",
        "//base:text",
    ],
)

cc_library(
    name = "native_model",
    srcs = [
        "config.cc",
        "config_guess.cc",
        "config_guess.h",
        "model_hash.cc",
        "native_model.cc",
        "stack_reader.cc",
        "stack_reader.h",
        "state_dict.cc",
        "training_notes.cc",
    ],
    hdrs = [
        "config.h",
        "load_limits.h",
        "model_hash.h",
        "native_model.h",
        "state_dict.h",
        "training_notes.h",
    ],
    linkopts = ["-lcrypto"],
    visibility = [
        ":__subpackages__",
        "//server:__pkg__",
    ],
    deps = [
        ":folders",
        "//base:text",
        "//files:file",
        "//files:json_depth",
        "//files:safetensors",
        "//proto:config",
        "//server/model",
        "@env//:json",
    ],
)

cc_library(
    name = "repository",
    srcs = [
        "discovery.cc",
        "pipeline_files.cc",
        "pipeline_loading.cc",
        "repository.cc",
        "stray_configs.cc",
        "stray_configs.h",
        "triton_config.cc",
        "weights_files.cc",
    ],
    hdrs = [
        "discovery.h",
        "model_files.h",
        "pipeline_files.h",
        "pipeline_loading.h",
        "repository.h",
        "triton_config.h",
        "weights_files.h",
    ],
    visibility = [
        "//fuzz:__pkg__",
        "//server:__pkg__",
    ],
    deps = [
        ":folders",
        ":native_model",
        "//files:file",
        "//files:safetensors",
        "//proto:triton",
        "//server/loader/onnx",
        "//server/loader/pipeline",
        "//server/loader/triton",
    ],
)

cc_test(
    name = "native_model_test",
    srcs = ["native_model_test.cc"],
    deps = [
        ":native_model",
        "@env//:gtest",
    ],
)

cc_library(
    name = "trained",
    srcs = [
        "checkpoints.cc",
        "publish.cc",
        "version_file.cc",
        "version_file.h",
    ],
    hdrs = [
        "checkpoints.h",
        "publish.h",
    ],
    visibility = ["//server:__pkg__"],
    deps = [
        ":repository",
        "//server/model/training",
        "@env//:json",
    ],
)

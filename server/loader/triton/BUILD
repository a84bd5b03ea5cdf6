cc_library(
    name = "triton",
    srcs = [
        "ensemble.cc",
        "fields.cc",
        "interface.cc",
        "settings.cc",
        "text.cc",
        "triton_model.cc",
    ],
    hdrs = [
        "ensemble.h",
        "fields.h",
        "file_names.h",
        "interface.h",
        "settings.h",
        "text.h",
        "triton_model.h",
    ],
    # It runs once for each model, and compiles far sooner.
    copts = ["-O1"],
    visibility = ["//server/loader:__subpackages__"],
    deps = [
        "//files:file",
        "//proto:inference_types",
        "//proto:triton",
        "//server/loader:folders",
        "//server/loader:native_model",
    ],
)

# It needs neither gRPC nor a model, so its fuzzer builds quickly.
cc_library(
    name = "json",
    srcs = [
        "json_reader.cc",
        "json_request.cc",
        "json_values.cc",
    ],
    hdrs = [
        "json_reader.h",
        "json_request.h",
        "json_values.h",
    ],
    visibility = ["//fuzz:__pkg__"],
    deps = [
        "//base:tensor",
        "//proto:inference_types",
    ],
)

# For each file: {"NAME", "BYTES"sv},
genrule(
    name = "page_files",
    srcs = glob(
        ["page/*"],
        allow_empty = True,
    ),
    outs = ["page_files.inc"],
    cmd = r"""for file in $(SRCS); do
      echo "{\"$${file##*/}\","
      od -An -v -tx1 "$$file" | sed 's/ /\\x/g; s/.*/"&"/'
      echo '""sv},'
    done >$@""",
)

cc_library(
    name = "http",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "json_*",
            "listener.h",
            "origins.h",
        ],
    ) + ["page_files.inc"],
    hdrs = [
        "listener.h",
        "origins.h",
    ],
    implementation_deps = ["//base:percent"],
    linkopts = ["-lz"],
    visibility = ["//server:__pkg__"],
    deps = [
        ":json",
        "//files:descriptor",
        "//proto:inference",
        "//proto:translate",
        "//server/rpc:common",
        "//server/rpc:listener",
        "//server/rpc:stream_wire",
        "//server/rpc/inference",
        "@env//:beast",
        "@env//:json",
    ],
)

cc_library(
    name = "link",
    srcs = [
        "frame_reader.cc",
        "frame_writer.cc",
        "link_end.cc",
        "packets.cc",
        "poller.cc",
        "poller.h",
    ],
    hdrs = [
        "frame_reader.h",
        "frame_writer.h",
        "link_end.h",
        "packets.h",
        "protocol.h",
        "rings.h",
        "spinners.h",
    ],
    visibility = [
        "//client:__subpackages__",
        "//server/rpc:__subpackages__",
    ],
    deps = [
        "//base:spin",
        "//files:descriptor",
        "//kernels/cpu:processors",
    ],
)

cc_test(
    name = "frames_test",
    srcs = ["frames_test.cc"],
    deps = [
        ":link",
        "@env//:gtest",
    ],
)

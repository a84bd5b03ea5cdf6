cc_binary(
    name = "bench-serve",
    srcs = [
        "child.cc",
        "child.h",
        "echo.cc",
        "echo.h",
        "main.cc",
        "scripts.cc",
        "trials.cc",
        "trials.h",
    ],
    linkopts = ["-lcurl"],
    deps = [
        "//client/cpp:client",
        "//client/load",
        "//files:safetensors",
        "@env//:cli11",
    ],
)

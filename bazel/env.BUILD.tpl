load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")

package(default_visibility = ["//visibility:public"])

PREFIX = "%{prefix}"

# The environment with the compiler. It is PREFIX, but for a cross build.
COMPILERS = "%{compilers}"

CUDA_PREFIX = "%{cuda_prefix}"

# For the fuzzers: a program in place of gcc, and the environment with its headers.
COMPILER = "%{compiler}"

CLANG_PREFIX = "%{clang_prefix}"

exports_files(["protoc", "grpc_cpp_plugin", "nvcc"])

filegroup(name = "lock", srcs = ["prefix"])

cc_toolchain_config(
    name = "config",
    abi_libc_version = "local",
    abi_version = "local",
    compile_flags = [
        "-isystem" + PREFIX + "/include",
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",
        "-Werror",
        "-DNDEBUG",  # Must match the prebuilt Abseil, in every mode.
    ],
    compiler = "gcc",
    cpu = "k8",
    cxx_builtin_include_directories = [PREFIX] + ([COMPILERS] if COMPILERS != PREFIX else []) + ([CLANG_PREFIX] if COMPILER else []),
    dbg_compile_flags = ["-g"],
    host_system_name = "local",
    link_flags = [
        "-L" + PREFIX + "/lib",
        "-Wl,-rpath," + PREFIX + "/lib",
        "-Wl,--as-needed",
    ] + (["-Wl,-rpath-link," + PREFIX + "/lib", "-Wl,--disable-new-dtags"] if COMPILERS != PREFIX else []),
    link_libs = ["-lstdc++", "-lm", "-pthread"],
    opt_compile_flags = ["-O2"],
    target_libc = "glibc",
    target_system_name = "local",
    tool_paths = {
        tool: COMPILERS + "/bin/%{triplet}-" + tool
        for tool in ["gcc", "cpp", "ar", "ld", "nm", "gcov", "objcopy", "objdump", "strip", "dwp", "llvm-cov"]
    } | ({"gcc": COMPILER} if COMPILER else {}),
    toolchain_identifier = "conda",
    unfiltered_compile_flags = ["-fno-canonical-system-headers"],
)

cc_toolchain(
    name = "cc",
    all_files = ":lock",
    compiler_files = ":lock",
    dwp_files = ":lock",
    linker_files = ":lock",
    objcopy_files = ":lock",
    strip_files = ":lock",
    toolchain_config = ":config",
)

toolchain(name = "toolchain", toolchain = ":cc", toolchain_type = "@bazel_tools//tools/cpp:toolchain_type")

cc_library(name = "beast", linkopts = ["-lssl", "-lcrypto"])

cc_library(name = "cli11")

# With the headers of cuBLAS and cuDNN, which are loaded on first use.
cc_library(
    name = "cudart",
    srcs = glob(["cuda/*.a"], allow_empty = True),
    hdrs = glob(["cuda/include/**"], allow_empty = True),
    includes = ["cuda/include"],
    linkopts = ["-ldl", "-lrt", "-Wl,-rpath," + CUDA_PREFIX + "/lib"],
    target_compatible_with = [] if CUDA_PREFIX else ["@rondo//bazel:never"],
)

cc_library(name = "dnnl", linkopts = ["-ldnnl", "-lgomp"])

cc_library(name = "grpc", linkopts = %{grpc})

cc_library(name = "gtest", testonly = True, linkopts = ["-lgtest_main", "-lgmock", "-lgtest"])

cc_library(name = "hwy", linkopts = ["-lhwy"])

cc_library(name = "json")

cc_library(name = "onnxruntime", linkopts = ["-lonnxruntime"])

cc_library(name = "prometheus", linkopts = ["-lprometheus-cpp-pull", "-lprometheus-cpp-core"])

cc_library(name = "sndfile", linkopts = ["-lsndfile"])

cc_library(name = "spdlog", defines = ["SPDLOG_COMPILED_LIB", "SPDLOG_FMT_EXTERNAL"], linkopts = ["-lspdlog", "-lfmt"])

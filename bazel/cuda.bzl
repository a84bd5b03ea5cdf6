"""Compiles CUDA sources with the variant's nvcc."""

load("@env//:variant.bzl", "HAS_CUDA")

# The `target_compatible_with` of whatever the cpu variant leaves out.
NEEDS_CUDA = [] if HAS_CUDA else ["//bazel:never"]

def _cuda_object_impl(ctx):
    headers = [dep[CcInfo].compilation_context.headers for dep in ctx.attr.deps]

    def nvcc(verb, flags, output):
        ctx.actions.run(
            executable = ctx.file._nvcc,
            arguments = ["-std=c++20", "-O3", "-I.", "-Xcompiler=-fPIC", "--expt-relaxed-constexpr"] +
                        ["-Werror=all-warnings"] + flags + [ctx.file.src.path, "-o", output.path],
            inputs = depset([ctx.file.src] + ctx.files.hdrs, transitive = headers),
            outputs = [output],
            env = {"PATH": "/usr/bin:/bin"},
            mnemonic = "Nvcc",
            progress_message = verb + " %{label}",
        )

    nvcc("Compiling", ["-c"], ctx.outputs.out)

    # Images have code for the oldest GPU too, which a build for a newer one would not check.
    checked = ctx.actions.declare_file(ctx.label.name + ".checked")
    nvcc("Checking", ["-fdevice-syntax-only", "-fatbin", "-gencode=arch=compute_75,code=sm_75"], checked)
    return [OutputGroupInfo(_validation = depset([checked]))]

_cuda_object = rule(
    implementation = _cuda_object_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "hdrs": attr.label_list(allow_files = True),
        "out": attr.output(),
        "src": attr.label(allow_single_file = [".cu"]),
        "_nvcc": attr.label(default = "@env//:nvcc", allow_single_file = True),
    },
)

def cuda_library(name, srcs, hdrs, device_hdrs = [], deps = []):
    """A cc_library whose sources nvcc compiles.

    Args:
      name: The library's name.
      srcs: The .cu files.
      hdrs: Headers for host code.
      device_hdrs: Headers that `srcs` alone include.
      deps: The cc_library targets whose headers `srcs` include.
    """
    for src in srcs:
        _cuda_object(
            name = src + ".object",
            src = src,
            out = src + ".pic.o",
            hdrs = hdrs + device_hdrs,
            deps = deps,
            target_compatible_with = NEEDS_CUDA,
        )
    native.cc_library(
        name = name,
        srcs = [src + ".pic.o" for src in srcs],
        hdrs = hdrs,
        linkstatic = True,
        deps = deps + ["@env//:cudart"],
    )

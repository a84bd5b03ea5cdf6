"""Exposes the conda environments (compiler, libraries, protoc, the variant's CUDA) as @env.

Only targets that depend on @env//:cudart or @env//:nvcc see CUDA, so all others compile to the same
objects in every variant.
"""

# Machine code alone: a driver cannot load PTX from a toolkit newer than itself.
_GENCODE = "-gencode arch=compute_{0},code=sm_{0}"

_NVCC = """#!/bin/sh
PATH={cuda}/bin:$PATH exec {cuda}/bin/nvcc -ccbin {prefix}/bin/x86_64-conda-linux-gnu-g++ \
-Wno-deprecated-gpu-targets {gencode} "$@"
"""

_VARIANT = """VARIANT = {variant}
HAS_CUDA = VARIANT != "cpu"
ARCHS = {archs}

# [name, tag suffix, driver, archs] for each that is on, the most preferred first.
VARIANTS = {variants}
"""

# protoc and its plugin must match the libraries, and so are those of aarch64 too.
_EMULATED = """#!/bin/sh
exec {compilers}/bin/qemu-execve-aarch64 -cpu cortex-a72 -L {compilers}/{triplet}/sysroot {program} "$@"
"""

def _link_cuda(ctx, cuda):
    target = cuda + "/targets/x86_64-linux"
    ctx.symlink(target + "/lib/libcudart_static.a", "cuda/libcudart_static.a")
    for path in ctx.path(target + "/include").readdir() + ctx.path(cuda + "/include").readdir():
        if path.basename.endswith((".h", ".hpp")) or path.basename in ["crt", "nv"]:
            ctx.symlink(path, "cuda/include/" + path.basename)

def _env_impl(ctx):
    prefix = ctx.getenv("RONDO_PREFIX") or fail("run Bazel through ./dev, as in ./dev bazel build //...")
    compilers = ctx.getenv("RONDO_TOOLCHAIN")
    triplet = ctx.getenv("RONDO_TRIPLET")
    cuda = ctx.getenv("RONDO_CUDA_PREFIX")
    archs = ctx.getenv("RONDO_ARCHS")
    grpc = ctx.execute(
        [ctx.getenv("RONDO_PKG_CONFIG"), "--libs-only-l", "grpc++", "protobuf"],
        environment = {"PKG_CONFIG_PATH": prefix + "/lib/pkgconfig"},
    )
    if grpc.return_code:
        fail(grpc.stderr)

    # A prefix is named after a hash of its lock file, so a changed lock rebuilds what uses it.
    ctx.file("prefix", prefix)
    for name in ["protoc", "grpc_cpp_plugin"]:
        program = prefix + "/bin/" + name
        if compilers == prefix:
            ctx.symlink(program, name)
        else:
            ctx.file(name, _EMULATED.format(compilers = compilers, triplet = triplet, program = program))
    if cuda:
        _link_cuda(ctx, cuda)
    gencode = " ".join([_GENCODE.format(arch) for arch in archs.split(",")])
    ctx.file("nvcc", _NVCC.format(prefix = prefix, cuda = cuda, gencode = gencode))
    ctx.file("variant.bzl", _VARIANT.format(
        variant = repr(ctx.getenv("RONDO_VARIANT")),
        archs = repr(archs if cuda else ""),
        variants = [entry.split(":") for entry in ctx.getenv("RONDO_VARIANTS").split(" ")],
    ))
    ctx.template("BUILD", Label("//bazel:env.BUILD.tpl"), {
        "%{clang_prefix}": ctx.getenv("RONDO_CLANG", ""),
        "%{compiler}": ctx.getenv("RONDO_COMPILER", ""),
        "%{compilers}": compilers,
        "%{cuda_prefix}": cuda,
        "%{grpc}": repr([flag for flag in grpc.stdout.strip().split(" ") if flag]),
        "%{prefix}": prefix,
        "%{triplet}": triplet,
    })

env_repository = repository_rule(implementation = _env_impl, configure = True)

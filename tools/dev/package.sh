# Packs programs with their libraries, so that they run on any Linux with glibc 2.28 or later.
# For aarch64 that is 2.34.

# Prints "NAME => PATH" for each library that some programs load.
loaded_libraries() {
  local program qemu
  cross_building || {
    ldd "$@"
    return
  }
  use_emulator
  for program in "$@"; do "$qemu" -E LD_TRACE_LOADED_OBJECTS=1 "$program"; done
}

# pack FOLDER PROGRAM...: fills FOLDER/bin and FOLDER/lib.
pack() {
  local folder=$1 prefix name path
  shift
  prefix=$(libraries)
  rm -rf "$folder"
  mkdir -p "$folder"/{bin,lib}
  install -m755 "$@" "$folder/bin"
  loaded_libraries "$@" | awk -v prefix="$prefix/" 'index($3, prefix) == 1 { print $1, $3 }' | sort -u |
    while read -r name path; do install -m755 "$path" "$folder/lib/$name"; done
  # Stripping after patchelf can corrupt a file.
  "$(compilers)/bin/$(triplet)-strip" --strip-unneeded "$folder"/{bin,lib}/*
  # An RPATH, unlike a RUNPATH, also serves the libraries that are loaded on first use.
  # shellcheck disable=SC2016
  "$(environment cpu)/bin/patchelf" --force-rpath --set-rpath '$ORIGIN/../lib' "$folder"/bin/*
}

add_cuda_libraries() {
  local prefix
  prefix=$(cuda_environment)
  # cuDNN loads its own parts, cuBLAS and NVRTC as it needs them.
  cp --dereference --reflink=auto "$prefix"/lib/lib{cudnn*.so.?,cublas*.so.??,nvrtc.so.??,nvrtc-builtins.so.??.?} "$1/lib"
}

# The files that Bazel built for some targets.
built_files() { command_bazel cquery --output=files --ui_event_filters=-info --noshow_progress "$1"; }

locked_grpc() { sed -nE 's/^libgrpc=([0-9]+\.[0-9]+).*/\1/p' "env/lock/$1.txt"; }

pack_programs() {
  local programs
  choose_variant
  ! cross_building || [[ $(locked_grpc aarch64) == "$(locked_grpc cpu)" ]] ||
    die "the server needs gRPC $(locked_grpc cpu), and env/lock/aarch64.txt has $(locked_grpc aarch64); see docs/development.md#aarch64"
  command_bazel build //:programs
  mapfile -t programs < <(built_files //:programs)
  pack "$1" "${programs[@]}"
}

command_build() {
  local with_cuda_libraries=false folder=dist
  if [[ ${1-} == --with-cuda-libraries ]]; then
    with_cuda_libraries=true
    shift
  fi
  no_arguments "$@"
  ! cross_building || folder=out/$platform
  pack_programs "$folder"
  # They take gigabytes, so a machine without a GPU leaves them to the host that runs dist/.
  if [[ $variant != cpu ]] && { $with_cuda_libraries || has_driver; }; then add_cuda_libraries dist; fi
  say "$folder/ holds the $variant variant"
}

command_gpu_bundle() {
  no_arguments "$@"
  local folder=out/gpu-bundle programs
  variant=${variant:-cuda}
  [[ $variant != cpu ]] || die "gpu-bundle needs a CUDA variant"
  command_bazel build //:programs //bench //bench/models:bench-models //bench/serve:bench-serve //examples/library //:gpu_tests \
    //server/loader/onnx/import:run_cases
  mapfile -t programs < <(built_files '//:programs + //bench + //bench/models:bench-models + //bench/serve:bench-serve +
    //examples/library + //server/loader/onnx/import:run_cases + tests(//:gpu_tests)')
  pack "$folder" "${programs[@]}"
  "$(environment cpu)/bin/x86_64-conda-linux-gnu-g++" -shared -fPIC -nostdlib++ tests/mocks/clock.cc \
    -o "$folder/bin/clock.so"
  git ls-files --cached --others --exclude-standard tests examples client/python 'bench/*.py' pyproject.toml |
    xargs cp --parents -t "$folder"
  install -m755 tools/gpu/run-tests "$folder"
  tar -C out -I 'xz -3 -T0' -cf "$folder.tar.xz" gpu-bundle
  say "$folder.tar.xz is ready; on the GPU's host, unpack it and run gpu-bundle/run-tests"
}

# Chooses the variant, the platform and the GPU architectures, and runs Bazel for them.

variant=
archs=
platform=linux-x86_64

cross_building() { [[ $platform == linux-aarch64 ]]; }

# The prefixes of the platform's libraries, and of its compiler.
libraries() { if cross_building; then environment aarch64; else environment cpu; fi; }
compilers() { if cross_building; then environment cross; else environment cpu; fi; }

triplet() { echo "${platform#linux-}-conda-linux-gnu"; }

# Lets qemu-execve-aarch64 run a cross build's programs, and sets `qemu` to its path.
use_emulator() {
  local prefix
  prefix=$(environment cross)
  qemu=$prefix/bin/qemu-execve-aarch64
  export QEMU_LD_PREFIX=$prefix/aarch64-conda-linux-gnu/sysroot
}

has_driver() { nvidia-smi --list-gpus &>/dev/null; }

query_gpus() { nvidia-smi --query-gpu="$1" --format=csv,noheader | sort -u; }

# The most preferred that the driver and the oldest GPU can run.
variant_for_this_machine() {
  local driver oldest name least
  if ! has_driver; then
    say "no NVIDIA driver here, so the variant is cpu (--variant cuda builds for a GPU)"
    echo cpu
    return
  fi
  driver=$(query_gpus driver_version)
  oldest=$(query_gpus compute_cap | tr -d . | sort -n | sed -n 1p)
  for name in $(preferred_cuda_variants); do
    least=$(matrix "variant.$name.archs")
    if ((${driver%%.*} >= $(matrix "variant.$name.driver") && oldest >= ${least%%[!0-9]*})); then
      echo "$name"
      return
    fi
  done
  say "no CUDA variant runs on driver $driver with sm_$oldest, so the variant is cpu"
  echo cpu
}

# check_platform COMMAND
check_platform() {
  [[ $platform != linux-x86_64 ]] || return 0
  cross_building || die "--platform is \"$platform\"; it takes linux-x86_64 or linux-aarch64"
  [[ $1 == @(arm-test|bazel|build|image) ]] ||
    die "$1 does not work for $platform; arm-test, bazel, build and image do"
}

choose_variant() {
  ! cross_building || [[ ${variant:=cpu} == cpu ]] || die "only the cpu variant builds for $platform"
  [[ -n $variant ]] || variant=$(variant_for_this_machine)
  variant=$(resolve_variant "$variant")
  if [[ $archs == all ]]; then
    archs=$(matrix "variant.$variant.archs")
  elif [[ -z $archs ]] && has_driver; then
    archs=$(query_gpus compute_cap | tr -d . | paste -sd,)
  fi
  # Hopper's kernels need the instructions that only 90a has.
  archs=$(sed -E 's/\b90\b/90a/' <<<"${archs:-90}")
  [[ $archs =~ ^[0-9]+a?(,[0-9]+a?)*$ ]] ||
    die "--archs is \"$archs\"; it takes all, or a list such as 80,90a"
}

# Prints the prefix of the variant's CUDA toolkit, or nothing for cpu.
cuda_environment() {
  [[ $variant != cpu ]] || return 0
  grep -qsF "libcudnn=$(matrix "variant.$variant.cudnn")=" "$root/env/lock/$variant.txt" ||
    die "env/lock/ does not pin $variant as env/variants.ini has it; run ./dev lock $variant"
  environment "$variant"
}

# precompile PREFIX NAME [FLAG...]: puts bazel/precompiled/ into the environment, where .bazelrc has
# it included, in a form for builds with those flags. gcc passes over a form that does not fit.
precompile() {
  local folder=$1/include/rondo header form compiler
  compiler=$(compilers)/bin/$(triplet)-g++
  form=$2-$(cat "$root"/bazel/precompiled/*.h | sha256sum | cut -c1-12)
  mkdir -p "$folder"/{std,grpc,test}.h.gch
  (
    flock 9
    [[ ! -e $folder/$form ]] || exit 0
    rm -f "$folder/$2"-* "$folder"/*.gch/"$2"
    cp "$root"/bazel/precompiled/*.h "$folder"
    for header in grpc:-O2 std:-O2 test:-O0; do
      "$compiler" -std=c++23 -fPIC -DNDEBUG -isystem "$1/include" \
        "${header#*:}" "${@:3}" -x c++-header "$folder/${header%:*}.h" -o "$folder/${header%:*}.part" &&
        mv "$folder/${header%:*}.part" "$folder/${header%:*}.h.gch/$2" &
    done
    wait
    touch "$folder/$form"
  ) 9>"$folder/lock"
}

command_bazel() {
  local bazel prefix compilers cuda options=() flags=()
  choose_variant
  cuda=$(cuda_environment)
  bazel=$(environment bazel)
  prefix=$(libraries)
  compilers=$(compilers)
  if cross_building; then
    # As on x86-64, char is signed, and only the multiply-adds that the code asks for are fused.
    flags=(-fsigned-char -ffp-contract=off)
    [[ ${1-} != @(build|test|run|cquery) ]] || options=(--config=aarch64 "${flags[@]/#/--copt=}")
  fi
  # The variants share their host code's objects through the disk cache, and so do clones.
  if [[ ${1-} == @(build|test|run) ]]; then
    options+=(--disk_cache="$cache/bazel")
    precompile "$prefix" plain "${flags[@]}"
    [[ $* != *--config=asan* ]] || precompile "$prefix" asan -O0 -g1 -fsanitize=address,undefined
  fi
  RONDO_PREFIX=$prefix RONDO_TOOLCHAIN=$compilers RONDO_TRIPLET=$(triplet) \
    RONDO_PKG_CONFIG=$(environment cpu)/bin/pkg-config \
    RONDO_CUDA_PREFIX=$cuda RONDO_VARIANT=$variant RONDO_ARCHS=$archs \
    RONDO_VARIANTS=$(variants_for_bazel) CONDA_PREFIX=$bazel JAVA_HOME=$bazel/lib/jvm \
    PATH=$bazel/bin:$PATH bazel "${@:1:1}" "${options[@]}" "${@:2}"
}

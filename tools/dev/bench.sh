# Runs the benchmarks, and the one test that is too large for CI.

bench_gpu() {
  choose_variant
  [[ $variant != cpu ]] || die "bench gpu needs a GPU; ./dev gpu-bundle packs it for another host"
  command_bazel build //bench
  cd "$caller"
  exec "$root/bazel-bin/bench/bench" gpu "$@"
}

bench_cpu() {
  local peers
  peers=$(environment bench)
  RONDO_PEERS=$peers command_bazel build //bench/cpu
  cd "$caller"
  # Unless this is set, libxsmm has OpenMP pin the main thread, and with it all that it starts.
  OMP_PROC_BIND=false exec "$root/bazel-bin/bench/cpu/cpu" "$@"
}

bench_serve() {
  local python
  python=${PYTHON:-$(environment python)/bin/python}
  command_build
  command_bazel build //bench/serve:bench-serve
  cd "$caller"
  PYTHON=$python PYTHONPATH=$root/client/python exec "$root/bazel-bin/bench/serve/bench-serve" \
    --server-program "$root/dist/bin/rondo-server" --scripts "$root/bench" "$@"
}

# The peer on a GPU needs JAX, which the environment lacks, so PYTHON may name another.
time_on_device() {
  local python
  python=${PYTHON:-$(environment python)/bin/python}
  command_bazel build //bench/models:bench-models
  cd "$caller"
  PYTHONPATH=$root/client/python exec "$python" "$root/bench/$1.py" --programs "$root/bazel-bin/bench/models" "${@:2}"
}

bench_models() { time_on_device models "$@"; }

bench_linear() { time_on_device linear "$@"; }

# The environment's PyTorch has no CUDA, so PYTHON may name another.
time_python_client() {
  local python
  python=${PYTHON:-$(environment python)/bin/python}
  command_build
  cd "$caller"
  PYTHONPATH=$root/client/python exec "$python" "$root/bench/$1.py" --programs "$root/dist/bin" "${@:2}"
}

bench_train() { time_python_client training "$@"; }

bench_onnx() { time_python_client graphs "$@"; }

bench_feed() { time_python_client feeding "$@"; }

bench_overload() { time_python_client overload "$@"; }

bench_scaling() { time_python_client scaling "$@"; }

# The wheel `tritonserver` has only bindings. NVIDIA's PyTriton has the server itself, whose Python
# back end gives empty outputs under NumPy 2. RONDO_TRITON may name the folder for them.
bench_triton() {
  local folder=${RONDO_TRITON:-$cache/pytriton-0.7.0} prefix
  prefix=$(environment python)
  "$prefix/bin/python" -m venv --system-site-packages --without-pip "$folder"
  "$folder/bin/python" -m pip install --quiet --no-deps --only-binary :all: \
    nvidia-pytriton==0.7.0 numpy==1.26.4
  time_python_client triton_peer --triton "$folder" "$@"
}

command_bench() {
  [[ $(type -t "bench_${1-}") == function ]] ||
    die "unknown benchmark \"${1-}\"; ./dev help lists them"
  "bench_$1" "${@:2}"
}

# Takes GoogleTest's flags.
command_matrix() {
  command_bazel build //kernels:matrix_test
  RONDO_FULL_MATRIX=1 exec bazel-bin/kernels/matrix_test "$@"
}

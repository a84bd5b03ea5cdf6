# Runs the C++ tests, and then the end-to-end tests against dist/.

# Real models and their expected results. Tests that need them skip where they are absent.
export RONDO_TEST_DATA=${RONDO_TEST_DATA:-$root/../shared/data}
# The CUDA driver maps memory into the range that AddressSanitizer would protect, and the prebuilt
# Protobuf fills lists without telling it. Some tests preload a mock before it.
export ASAN_OPTIONS=protect_shadow_gap=0:detect_container_overflow=0:verify_asan_link_order=0
export LSAN_OPTIONS=suppressions=$root/tools/dev/leaks.txt:print_suppressions=0

command_test() {
  local sanitizer='' options=() reports=out/reports status=0 python
  if [[ ${1-} == --sanitize ]]; then
    sanitizer=${2-}
    [[ $sanitizer == @(asan|tsan) ]] || die "--sanitize takes asan or tsan"
    options=(--config="$sanitizer")
    shift 2
  fi
  no_arguments "$@"
  choose_variant
  python=$(environment python)/bin/python
  RONDO_CXX=$(environment cpu)/bin/x86_64-conda-linux-gnu-g++
  RONDO_OLDEST_PYTHON=$(environment oldest)/bin/python
  export RONDO_CXX RONDO_OLDEST_PYTHON
  rm -rf "$reports"
  mkdir -p "$reports"
  command_bazel test //... --keep_going "${options[@]}" --build_event_json_file="$reports/bazel.json" ||
    status=1
  if [[ $sanitizer != tsan ]]; then
    if [[ -n $sanitizer ]]; then
      export RONDO_PROGRAMS=$root/out/sanitized
      install -Dt "$RONDO_PROGRAMS" bazel-bin/{client/cli/rondo,client/cpp/run_client,server/rondo-{onnxruntime,server},server/loader/onnx/import/run_cases}
    else
      command_build
      command_bazel build //client/cpp:run_client //server/loader/onnx/import:run_cases
    fi
    (use_environment deploy && use_environment python && pytest -q -rs --junitxml="$reports/pytest.xml" tests) || status=1
  fi
  [[ -d $RONDO_TEST_DATA/cases ]] ||
    say "the tests of real models did not run, since RONDO_TEST_DATA ($RONDO_TEST_DATA) has none"
  "$python" tools/count_tests.py "$reports" "$status"
  return $status
}

command_soak() {
  local minutes=30
  if [[ ${1-} == --minutes ]]; then
    minutes=${2-}
    [[ $minutes =~ ^[1-9][0-9]*$ ]] || die "--minutes takes a whole number"
    shift 2
  fi
  no_arguments "$@"
  command_build
  use_environment python
  RONDO_SOAK_SECONDS=$((minutes * 60)) pytest -q -s tests/test_soak.py
}

# conftest.py needs PyTorch, which this environment lacks.
command_pipecat_test() {
  no_arguments "$@"
  [[ -n ${RONDO_PROGRAMS-} ]] || command_build
  use_environment pipecat
  python -c 'import pipecat' # Or the tests would skip.
  pytest -q --noconftest tests/test_pipecat.py
}

# conftest.py needs PyTorch, which this environment lacks.
command_tracing_test() {
  no_arguments "$@"
  [[ -n ${RONDO_PROGRAMS-} ]] || command_build
  use_environment tracing
  python -c 'import opentelemetry.sdk' # Or the tests would skip.
  pytest -q --noconftest tests/test_real_collector.py
}

command_browser_test() {
  local prefix
  prefix=$(environment browser)
  [[ -n ${RONDO_PROGRAMS-} ]] || command_build
  use_environment python
  RONDO_BROWSER=$prefix PYTHONPATH=$(echo "$prefix"/lib/python3.??/site-packages) \
    pytest -q -rs tests/test_page.py "$@"
}

# NVIDIA's wheel needs a newer glibc than many hosts have, so it runs on the environment's.
command_perf_analyzer_test() {
  no_arguments "$@"
  local prefix libraries
  prefix=$(environment perf_analyzer)
  libraries=$prefix/x86_64-conda-linux-gnu/sysroot/lib64
  command_build
  use_environment python
  pip install --quiet --root-user-action=ignore --no-deps --upgrade --target "$prefix/wheel" \
    --platform manylinux_2_38_x86_64 --platform manylinux1_x86_64 \
    perf-analyzer==2.60.0 tritonclient==2.60.0
  pip install --quiet --root-user-action=ignore --upgrade --target "$prefix/http" \
    gevent==25.9.1 geventhttpclient==2.3.4
  RONDO_PERF_ANALYZER=$(printf '%s\n' "$libraries/ld-linux-x86-64.so.2" --library-path \
    "$libraries:$prefix/lib" "$prefix/wheel/perf_analyzer/bin/perf_analyzer") \
    pytest -q tests/test_inference_protocol.py -k perf_analyzer
  # conda-forge's tritonclient lacks utils.shared_memory.
  PYTHONPATH=$prefix/wheel pytest -q tests/test_shared_memory.py -k tritons_own
  PYTHONPATH=$prefix/wheel:$prefix/http RONDO_REQUIRE_TRITON_HTTP=1 pytest -q tests/test_http_triton.py
}

# Builds the kernels and the engine for aarch64, and runs their tests under QEMU.

# Prints the patterns of the tests that take longest. QEMU is a hundred times slower at products.
slow_under_qemu() {
  local name cases
  echo '*/reference_*' '*.OfRandomGraphsAreFinite*' '*.TheSizesOfRealModels*' '*.EveryLayoutTypeAndPass*' \
    '*.AnyCountOfWorkers*' '*.ProductsHoldTheirBoundAtEveryBatch*' '*.TheSizeOfARealModel/*_f16'
  # These still run for the tanh RNN.
  for name in AStepOfALargeBatch MoreStepsThanAWindow RepeatsGiveTheSameBits; do
    for cases in lstm gru rnn_relu rnn_sigmoid _f16; do echo "*.$name*/*$cases*"; done
  done
}

command_arm_test() {
  local left_out='' reports=out/arm-reports status=0 qemu python processor filter
  if [[ ${1-} == --full ]]; then
    shift
  else
    left_out=$(slow_under_qemu | paste -sd' ' | tr ' ' :)
    say "leaving out the slowest tests, which --full runs"
  fi
  no_arguments "$@"
  platform=linux-aarch64
  use_emulator
  python=$(environment python)/bin/python
  mkdir -p "$reports"
  # The first has no extension that the kernels use. The second has them all, and SVE2.
  for processor in cortex-a53 neoverse-n2; do
    filter=$left_out
    [[ $processor == cortex-a53 ]] || filter+=':*/cpu_neon:*/cpu_neon_*:*/neon'
    say "testing on a $processor"
    command_bazel test //{base,engine,engine/tasks,graph,kernels,kernels/cpu,proto/link}:all \
      --build_tests_only --keep_going --test_filter="-$filter" \
      --run_under="$qemu" --test_env=QEMU_LD_PREFIX --test_env=QEMU_CPU="$processor" \
      --test_timeout=14400 --build_event_json_file="$reports/bazel.json" || status=1
    "$python" tools/count_tests.py "$reports" "$status"
  done
  return $status
}

// The cell's part of one turn, between cuBLAS's products: a thread for each unit and sequence, with
// everything in global memory. It has no barrier.
#include "kernels/cuda/passes.cuh"

namespace rondo::cuda {
namespace {

constexpr int kThreads = 256;

template <typename ThePass>
__device__ typename ThePass::Sums SumsAt(const float* sums, int64_t item) {
  if constexpr (ThePass::kProblem.has_gaps()) {
    return {sums[3 * item], sums[3 * item + 1], 0, sums[3 * item + 2]};
  } else {
    return reinterpret_cast<const typename ThePass::Sums*>(sums)[item];
  }
}

template <typename ThePass>
__device__ void TakeTurn(const TurnArguments& in, ThePass pass, int rank, int unit) {
  if (rank >= in.recurrence.batch) return;
  constexpr int kSends = ThePass::kProblem.sends_per_unit();
  const Problem& problem = in.recurrence.problem;
  const int64_t item = int64_t{rank} * problem.padded + unit;
  UnitState& kept = reinterpret_cast<UnitState*>(in.states)[item];
  UnitState state = in.turn <= 0 ? pass.Load(rank) : kept;
  typename ThePass::Sends sends = pass.First(state);
  if (in.turn >= 0) {
    const int phase = in.turn % ThePass::kPhases;
    typename ThePass::Input input = {};
    pass.Fetch(rank < in.running ? in.first_token + rank : kNoToken, input,
               [](auto* to, const auto* from) { *to = *from; });
    auto work = pass.Prepare(phase, input, state);
    if (rank < in.summed) work.sums += SumsAt<ThePass>(in.sums, item);
    sends = pass.Step(phase, work, state);
    pass.Write(phase, work, state);
    pass.Finish(rank);
    if (in.turn + 1 == problem.turns(in.recurrence.steps)) return pass.Store(rank, state);
    kept = state;
  }
  auto* operand =
      static_cast<typename ThePass::Operand*>(in.operand) + int64_t{rank} * problem.depth();
  for (int nth = 0; nth < kSends; ++nth)
    operand[FilledIndex(sizeof(*operand) == 2, unit, kSends, nth)] = sends[nth];
}

template <typename Element, Pass kPass>
__global__ void __launch_bounds__(kThreads) Turn(const __grid_constant__ TurnArguments in) {
  const Recurrence& all = in.recurrence;
  const uint32_t item = blockIdx.x * kThreads + threadIdx.x;
  const int rank = item / all.problem.padded;
  const int unit = item % all.problem.padded;

  VisitCell<Element>(all.problem.cell, [&]<typename Equations>(const Equations& equations) {
    TakeTurn(in, PassOf<kPass, Equations, Element>(equations, all, all.directions[0], unit), rank,
             unit);
  });
}

}  // namespace

cudaError_t LaunchTurn(const TurnArguments& arguments, cudaStream_t stream) {
  const Recurrence& all = arguments.recurrence;
  const int64_t items = int64_t{all.batch} * all.problem.padded;
  VisitKernel(all.problem, [&]<typename Element>(Element, auto pass) {
    Turn<Element, decltype(pass)::value>
        <<<(items + kThreads - 1) / kThreads, kThreads, 0, stream>>>(arguments);
  });
  return cudaGetLastError();
}

}  // namespace rondo::cuda

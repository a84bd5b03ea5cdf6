// A block takes one sequence through a small layer, forward. Nothing is exchanged, and a warp has
// all that its units need, so a step has one barrier where the persistent kernel has two. Gate
// warps do only what lies between one step and the next. Transfer warps, a thread for each unit, do
// the rest of the pass beside them.
//
// Registers: a gate warp holds the recurrent weights of 16 units, and its lanes their states.
// Shared: each step's token, and the inputs of the next few. Twice, for even and odd steps: h as
//   the operand, the sums that the product starts from, and the results.
// Global: the input product, y and the tape.
//
// The barrier before a step waits for its operand and its sums, and for the last step's results.
#include "kernels/cuda/passes.cuh"

namespace rondo::cuda {
namespace {

constexpr int kWarpUnits = 16;

template <typename Element, int kUnits>
struct Board {
  static constexpr int kGateThreads = kUnits / kWarpUnits * kWarp;
  static constexpr int kThreads = kGateThreads + kUnits;

  __device__ static void Meet() { ptx::Sync(0, kThreads); }

  // A lane finds its part of two fragments in one packet.
  __device__ Element& Operand(int step, int unit) {
    return operands[step & 1][unit / 32 * 32 + unit % 8 / 2 * 8 + unit % 32 / 8 * 2 + unit % 2];
  }

  alignas(kPacketBytes) Element operands[2][kUnits];
  Four sums[2][kUnits];
  // What a step finds, and the gates that made it.
  float2 states[2][kUnits];
  Four gates[2][kUnits];
  uint4 inputs[kAhead][kUnits];
  int tokens[kMaxSteps + 2 * kAhead];
};

// The product has h in each of its columns, and so gives each of four neighbouring lanes the same
// sums: four slots of two units. Two of them take a unit each.
template <typename Element, int kUnits>
__device__ void RunGates(const SoloArguments& in, const auto& equations,
                         Board<Element, kUnits>& board, int steps) {
  constexpr int kAcross = kUnits / 16;
  const Problem& problem = in.recurrence.problem;
  const Direction& memory = in.recurrence.directions[blockIdx.y];
  const int lane = threadIdx.x % kWarp;
  const int first = threadIdx.x / kWarp * kWarpUnits + lane / 4;
  const int across = (problem.depth() + 15) / 16;
  uint4 weights[2][2][kAcross];  // By unit, and by its even and odd slots.
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int unit = first + side * 8;
#pragma unroll
    for (int k = 0; k < kAcross; ++k) {
      const uint4* from = static_cast<const uint4*>(memory.weights) +
                          (unit / 4 * across + k) * kWarp + unit % 4 * 8 + lane % 4;
      const bool inside = unit < problem.padded && k < across;
      const uint4 low = inside ? __ldg(from) : uint4{}, high = inside ? __ldg(from + 4) : uint4{};
      weights[side][0][k] = {low.x, high.x, low.z, high.z};
      weights[side][1][k] = {low.y, high.y, low.w, high.w};
    }
  }
  const int unit = first + lane % 2 * 8;
  const bool writes = lane % 4 < 2, tapes = writes && memory.operands != nullptr;
  board.Meet();
  UnitState state = {board.states[0][unit].x, board.states[0][unit].y};
  const auto take = [&](int step) {
    const Four start = board.sums[step & 1][unit];
    Four d[2][2] = {{start, start}, {start, start}};
#pragma unroll
    for (int k = 0; k < kAcross; k += 2) {
      const uint4 b = reinterpret_cast<const uint4*>(board.operands[step & 1])[2 * k + lane % 4];
#pragma unroll
      for (int m = 0; m < 4; ++m)
        ptx::MultiplyAdd<Element>(d[m / 2][m % 2].at, weights[m / 2][m % 2][k], b.x, b.y);
#pragma unroll
      for (int m = 0; m < 4; ++m)
        ptx::MultiplyAdd<Element>(d[m / 2][m % 2].at, weights[m / 2][m % 2][k + 1], b.z, b.w);
    }
    Four slots;
#pragma unroll
    for (int i = 0; i < 4; ++i) slots[i] = lane % 2 == 0 ? d[0][i % 2][i] : d[1][i % 2][i];
    const Element h = equations.Advance(0, slots, state);
    if (tapes) board.gates[~step & 1][unit] = slots;
    if (writes) board.Operand(step + 1, unit) = h;
    if (writes) board.states[~step & 1][unit] = {state.h, state.c};
    board.Meet();
  };
#pragma unroll 1
  for (; steps >= 2; steps -= 2) take(0), take(1);
  if (steps == 1) take(0);
}

template <typename Element, int kUnits, typename Equations>
__device__ void RunTransferWarp(const SoloArguments& in, const Equations& equations,
                                Board<Element, kUnits>& board, int steps) {
  using ThePass = ForwardPass<Equations, Element>;
  using Input = typename ThePass::Input;
  static_assert(sizeof(Input) == sizeof(board.inputs[0][0]));
  const int unit = threadIdx.x - board.kGateThreads;
  const ThePass pass(equations, in.recurrence, in.recurrence.directions[blockIdx.y], unit);
  const auto input_at = [&](int place) -> Input& {
    return reinterpret_cast<Input&>(board.inputs[place][unit]);
  };
  const auto fetch = [&](int place, int token) {
    pass.Fetch(pass.exists() ? token : kNoToken, input_at(place),
               [](auto* to, const auto* from) { ptx::CopyAsync(to, from); });
    ptx::CommitCopies();
  };
  for (int step = 0; step < kAhead; ++step) {
    if (!pass.exists()) input_at(step) = {};
    fetch(step, board.tokens[step]);
  }
  UnitState state = pass.Load(blockIdx.x);
  board.Operand(0, unit) = state.h;
  board.states[0][unit] = board.states[1][unit] = {state.h, state.c};
  // While the gate warps take a step, this readies the next, and writes the last.
  int tokens[2] = {kNoToken, kNoToken};
#pragma unroll 1
  for (int first = 0;; first += kAhead) {
#pragma unroll
    for (int next = 0; next < kAhead; ++next) {
      ptx::AwaitCopies<kAhead - 1>();
      const Input input = input_at(next);
      const int later = board.tokens[first + next + kAhead];
      const typename ThePass::Work last = {board.gates[~next & 1][unit], tokens[next & 1], state};
      const float2 after = board.states[~next & 1][unit];
      state = {after.x, after.y};
      tokens[next & 1] = input.token;
      board.sums[next & 1][unit] = pass.Prepare(0, input, state).sums;
      fetch(next, later);
      pass.Write(0, last, state);
      if (first + next > steps) return pass.Store(blockIdx.x, state);
      board.Meet();
    }
  }
}

template <typename Element, int kUnits>
__global__ void __launch_bounds__(Board<Element, kUnits>::kThreads, 1)
    Solo(const __grid_constant__ SoloArguments in) {
  __shared__ Board<Element, kUnits> memory;
  auto& board = ptx::At<Board<Element, kUnits>>(ptx::Kept(ptx::AddressOf(&memory)));
  const Recurrence& all = in.recurrence;
  int steps = 0;
  for (int first = 0; first <= all.steps + kAhead + 1; first += board.kThreads) {
    const int step = first + threadIdx.x;
    const StepRow row = RowOfStep(all.batch, all.steps, in.offsets, step);
    const int rank = blockIdx.x;
    const bool has = rank < row.running;
    if (step <= all.steps + kAhead + 1)
      board.tokens[step] = has ? row.first_token + rank : kNoToken;
    steps += __syncthreads_count(has);
  }
  VisitCell<Element>(all.problem.cell, [&]<typename Equations>(const Equations& equations) {
    if constexpr (HasNarrowQuads({Equations::kCell, DType::kF16, Pass::kForward})) {
      threadIdx.x < board.kGateThreads ? RunGates(in, equations, board, steps)
                                       : RunTransferWarp(in, equations, board, steps);
    }
  });
}

template <typename Element, int kUnits = kQuadDepth>
void LaunchSized(const SoloArguments& arguments, cudaStream_t stream) {
  const Recurrence& all = arguments.recurrence;
  if constexpr (kUnits < kMaxSoloUnits) {
    if (all.problem.padded > kUnits)
      return LaunchSized<Element, kUnits + kQuadDepth>(arguments, stream);
  }
  Solo<Element, kUnits>
      <<<dim3(all.batch, all.direction_count), Board<Element, kUnits>::kThreads, 0, stream>>>(
          arguments);
}

}  // namespace

cudaError_t LaunchSolo(const SoloArguments& arguments, cudaStream_t stream) {
  arguments.recurrence.problem.precision == DType::kF16
      ? LaunchSized<__half>(arguments, stream)
      : LaunchSized<__nv_bfloat16>(arguments, stream);
  return cudaGetLastError();
}

}  // namespace rondo::cuda

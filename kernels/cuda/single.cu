// One step of a small batch in one launch, with both products. A block takes some units of
// kSingleSequences sequences. Its warps share out those units, 8 to each, and the depth. Then a
// thread applies the cell to one unit of one sequence.
//
// Registers: the weights, which are used once.
// Shared: x and h side by side, and then in their place each warp's sums.
//
// The state advances in place, so the cluster's barrier puts every read of h before any write.
#include "kernels/cuda/passes.cuh"

namespace rondo::cuda {
namespace {

constexpr int kWarps = kSingleThreads / kWarp;
static_assert(kWarps == kSingleSequences);

template <typename Element>
union Memory {
  // The padding spreads two sequences' packets over the banks.
  alignas(kPacketBytes) Element operand[kSingleSequences][kMaxSingleDepth + kQuadDepth];
  Four sums[kSingleSequences][kWarps * kUnitGroup + 1];  // By split, and then by unit.
};

__device__ int PartsOf(int depth) { return (depth + kQuadDepth - 1) / kQuadDepth; }

// A warp's part of a row, which is loaded in one go.
template <typename From>
struct RowPart {
  static constexpr int kEach = 8;

  __device__ RowPart(const From* row, int first, int count) : first(first + threadIdx.x % kWarp) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      values[i] = this->first + i * kWarp < count ? row[this->first + i * kWarp] : From(0.F);
  }

  template <typename To>
  __device__ void Store(To* row, int count) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first + i * kWarp < count) row[first + i * kWarp] = To(values[i]);
    }
  }

  int first;
  From values[kEach];
};

// A warp takes a sequence.
template <typename Element>
__device__ void Gather(const SingleArguments& in, Memory<Element>& memory) {
  const Recurrence& all = in.recurrence;
  const SingleArguments::Input& input = in.directions[blockIdx.z];
  const int warp = threadIdx.x / kWarp, rank = blockIdx.y * kSingleSequences + warp;
  if (rank >= all.batch) return;
  const int x_depth = PartsOf(in.inputs) * kQuadDepth, h_depth = PartsOf(all.hidden) * kQuadDepth;
  for (int first = 0; first < max(x_depth, h_depth); first += RowPart<float>::kEach * kWarp) {
    const RowPart x(static_cast<const Element*>(input.x) + rank * input.stride, first, in.inputs);
    const RowPart h(all.directions[blockIdx.z].h + rank * all.hidden, first, all.hidden);
    x.Store(memory.operand[warp], x_depth);
    h.Store(memory.operand[warp] + x_depth, h_depth);
  }
}

// A lane's share of a unit's weights, for one kQuadDepth of x and h.
template <Cell kCell>
__device__ void LoadQuad(const SingleArguments& in, int unit, int part, uint4 (&to)[4]) {
  const Recurrence& all = in.recurrence;
  const bool of_x = part < PartsOf(in.inputs);
  const int packets = (of_x ? in.inputs : all.problem.padded) / 8;
  const int packet = (of_x ? part : part - PartsOf(in.inputs)) * 4 + threadIdx.x % 4;
  const bool gap = IsGru(kCell) && !of_x, inside = unit < all.problem.padded && packet < packets;
  const uint4* from = static_cast<const uint4*>(of_x ? in.directions[blockIdx.z].weights
                                                     : all.directions[blockIdx.z].weights) +
                      unit * (gap ? 3 : 4) * packets + packet;
#pragma unroll
  for (int slot = 0; slot < 4; ++slot) {
    const int row = gap && slot == 3 ? 2 : slot;
    to[slot] = inside && !(gap && slot == 2) ? __ldg(from + row * packets) : uint4{};
  }
}

// The whole block calls it. It leaves `memory.sums`.
template <Cell kCell, typename Element>
__device__ void Multiply(const SingleArguments& in, Memory<Element>& memory) {
  const int lane = threadIdx.x % kWarp, place = threadIdx.x / 4;
  const int unit = blockIdx.x * in.units + place % in.units,
            splits = kWarps * kUnitGroup / in.units;
  const int parts = PartsOf(in.inputs) + PartsOf(in.recurrence.hidden);
  float d[2][2][4] = {};
  uint4 weights[2][4];
  int part = place / in.units;
  LoadQuad<kCell>(in, unit, part, weights[0]);
  Gather(in, memory);
  LoadQuad<kCell>(in, unit, part + splits, weights[1]);
  __syncthreads();
  while (part < parts) {
#pragma unroll
    for (int i = 0; i < 2 && part < parts; ++i, part += splits) {
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const auto* row = reinterpret_cast<const uint4*>(memory.operand[group * 8 + lane / 4]);
        ptx::MultiplyQuad<Element>(d[group], weights[i], row[part * 4 + lane % 4]);
      }
      LoadQuad<kCell>(in, unit, part + 2 * splits, weights[i]);
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int group = i / 2, side = i % 2;
    const auto& sums = d[group];
    memory.sums[group * 8 + lane % 4 * 2 + side][place] = {sums[0][side], sums[0][side + 2],
                                                           sums[1][side], sums[1][side + 2]};
  }
}

template <typename Element, typename Equations>
__global__ void __launch_bounds__(kSingleThreads, 2)
    Single(const __grid_constant__ SingleArguments in) {
  __shared__ Memory<Element> memory;
  const Recurrence& all = in.recurrence;
  const int sequence = threadIdx.x / in.units, own = threadIdx.x % in.units;
  const int rank = blockIdx.y * kSingleSequences + sequence;
  Multiply<Equations::kCell>(in, memory);
  const ForwardPass<Equations, Element> pass({}, all, all.directions[blockIdx.z],
                                             blockIdx.x * in.units + own);
  const bool works = sequence < kSingleSequences && rank < all.batch && pass.exists();
  UnitState state = works ? pass.Load(rank) : UnitState{};
  __syncthreads();
  ptx::SyncCluster();
  if (!works) return;
  auto work = pass.Prepare(0, {{}, rank}, state);
  for (int at = own; at < kWarps * kUnitGroup; at += in.units)
    work.sums += memory.sums[sequence][at];
  pass.Step(0, work, state);
  pass.Write(0, work, state);
  pass.Store(rank, state);
}

template <typename Element>
const void* KernelOf(Cell cell) {
  using F = Squash<false>;
  return reinterpret_cast<const void*>(cell == Cell::kLstm ? Single<Element, Lstm<F>>
                                                           : Single<Element, Gru<F, Cell::kGru>>);
}

}  // namespace

const void* SingleKernel(const Problem& problem) {
  return problem.precision == DType::kF16 ? KernelOf<__half>(problem.cell)
                                          : KernelOf<__nv_bfloat16>(problem.cell);
}

}  // namespace rondo::cuda

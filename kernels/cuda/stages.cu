// One launch takes a batch a few steps through a whole model. Each step first gathers x and each
// layer's h into the stages' operands. Then the blocks share out each stage's tiles, and write the
// results into the next stage's operand, or y.
//
// Registers and shared: a tile's sums, as stage_tiles.cuh has them.
// Global: the weights, which are used once and so stay where they are; the operands; the states.
// The host: the lists of rows, x, y and the exported states, which move in wide pieces.
//
// The grid's barrier before each stage waits for its operand. The first also puts every gathering
// of h before any write. The one after the last stage waits for y and the states.
#include <cooperative_groups.h>

#include <type_traits>

#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/stage_tiles.cuh"

namespace rondo::cuda {
namespace {

using namespace stages;

// Past so many small tiles for each block, large ones are quicker.
constexpr int kMostSmallTiles = 5;

__device__ TileMemory& SharedMemory() {
  extern __shared__ uint4 shared[];
  return *reinterpret_cast<TileMemory*>(shared);
}

__device__ void Barrier() { cooperative_groups::this_grid().sync(); }

// The grid's warps share out so many jobs.
__device__ void ForEachJob(int count, const auto& work) {
  for (int job = blockIdx.x * kWarps + threadIdx.x / kWarp; job < count;
       job += gridDim.x * kWarps) {
    work(job);
  }
}

// Calls `visit` with the start of a row, as its type.
__device__ void VisitRow(const Matrix& matrix, int64_t row, const auto& visit) {
  if (matrix.type == DType::kF32) return visit(matrix.row<float>(row));
  if (matrix.type == DType::kF16) return visit(matrix.row<__half>(row));
  visit(matrix.row<__nv_bfloat16>(row));
}

// A warp writes `total` values: `count` that it reads, and then zeros. Its loads go out together,
// because one from the host takes over a microsecond.
template <typename From, typename To>
__device__ void Move(const From* from, int count, To* to, int total) {
  constexpr int kAtOnce = 8;
  for (int first = Lane(); first < total; first += kAtOnce * kWarp) {
    From values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      values[i] = first + i * kWarp < count ? from[first + i * kWarp] : From(0.F);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kWarp < total) to[first + i * kWarp] = To(float(values[i]));
    }
  }
}

// The same without zeros, and 16 bytes to a lane where it can.
template <typename From, typename To>
__device__ void Transfer(const From* from, To* to, int count) {
  if constexpr (std::is_same_v<From, To>) {
    const size_t bytes = count * sizeof(To);
    const size_t bits = bytes | reinterpret_cast<size_t>(from) | reinterpret_cast<size_t>(to);
    if (bits % sizeof(uint4) == 0) {
      for (int at = Lane(); at < bytes / sizeof(uint4); at += kWarp)
        reinterpret_cast<uint4*>(to)[at] = reinterpret_cast<const uint4*>(from)[at];
      return;
    }
  }
  Move(from, count, to, count);
}

__device__ float* StateOf(const StepArguments& step, const Matrix& state, int layer, int row) {
  return state.row(row) + layer * step.layer_stride;
}

__device__ void GatherX(const Stages& in, int sequence, const StepRow& row) {
  VisitRow(in.step.x, 0, [&](const auto* x) {
    VisitRow(in.at[0].operand, sequence,
             [&](auto* to) { Transfer(x + row.x, to, in.at[0].inputs); });
  });
}

// Fills what follows the input in a stage's operand.
template <typename Element>
__device__ void GatherRest(const Stages& in, const Stage& stage, int sequence, const StepRow& row) {
  const int rest = stage.operand.columns - stage.inputs;
  if (stage.layer == Stage::kLinear) {
    if (Lane() < rest) stage.operand.row(sequence)[stage.inputs + Lane()] = 0;
    return;
  }
  Move(StateOf(in.step, in.step.h, stage.layer, row.from), stage.outputs,
       stage.operand.row<Element>(sequence) + stage.inputs, rest);
}

// Its code would lie in the way of every store, and few stages need it.
__device__ __noinline__ float Activated(Activation activation, float value) {
  return rows::Activated(activation, value);
}

// Turns a stage's sums into its results. It holds in registers what that needs.
template <typename Equations>
class Results {
 public:
  static constexpr int kSlots = SlotsOf(Equations::kCell);

  __device__ Results(const Stages& in, int index)
      : cell_(in.cell),
        count_(in.at[index].outputs),
        activated_(in.at[index].activated),
        activation_(in.at[index].activation),
        direct_(index + 1 == in.count && in.y.empty()),
        h_(StateOf(in.step, in.step.h, in.at[index].layer, 0)),
        c_(StateOf(in.step, in.step.c, in.at[index].layer, 0)),
        state_stride_(in.step.h.stride) {
    const Matrix& to = direct_                 ? in.step.y
                       : index + 1 == in.count ? in.y
                                               : in.at[index + 1].operand;
    to_ = to.data;
    type_ = to.type;
    stride_ = to.stride;
  }

  // Where an LSTM's c or a GRU's h is before the step, for the unit whose rows begin at `first`.
  __device__ const float* Carried(int first, const StepRow& row) const {
    return (Equations::kCell == Cell::kLstm ? c_ : h_) + int64_t{row.from} * state_stride_ +
           min(first / kSlots, count_ - 1);
  }

  // These two take the sums of four rows of the weights, from `first` on.
  __device__ void PutLinear(int first, int sequence, const StepRow& row, const Four& sums) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < count_) Put(first + i, sequence, row, sums[i]);
    }
  }

  __device__ void PutLayer(int first, int sequence, const StepRow& row, const Four& sums,
                           float carried) const {
    Equations equations;
    if constexpr (kSlots == 1) equations.cell = cell_;
#pragma unroll
    for (int at = 0; at < 4; at += kSlots) {
      const int unit = (first + at) / kSlots;
      if (unit >= count_) break;
      typename Equations::Slots slots;
#pragma unroll
      for (int i = 0; i < kSlots; ++i) slots[i] = sums[at + i];
      UnitState state = {carried, carried};
      Put(unit, sequence, row, equations.Advance(0, slots, state));
      const int64_t place = int64_t{row.to} * state_stride_ + unit;
      h_[place] = state.h;
      if (Equations::kCell == Cell::kLstm) c_[place] = state.c;
    }
  }

 private:
  __device__ void Put(int output, int sequence, const StepRow& row, float value) const {
    if (activated_) value = Activated(activation_, value);
    const uint32_t at = (direct_ ? row.y : sequence * stride_) + output;
    if (type_ == DType::kF32) {
      static_cast<float*>(to_)[at] = value;
    } else {
      static_cast<uint16_t*>(to_)[at] = type_ == DType::kF16
                                            ? __half_as_ushort(__half(value))
                                            : __bfloat16_as_ushort(__nv_bfloat16(value));
    }
  }

  Cell cell_;
  int count_;
  bool activated_;
  Activation activation_;
  bool direct_;  // Whether they are y, and go straight to the host.
  float *h_, *c_;
  int state_stride_;
  void* to_;
  DType type_;
  int stride_;
};

template <typename Element, typename Equations>
__device__ void RunSmall(const Stages& in, int index, const StepRow* rows, const Tile& tile) {
  const Stage& stage = in.at[index];
  const int first = tile.row + threadIdx.x % kQuads * 4, own = threadIdx.x / kQuads;
  const int sequence = tile.first_sequence + min(own, tile.sequences - 1);
  const StepRow row = rows[sequence];
  const bool linear = stage.layer == Stage::kLinear;
  const float carried = linear ? 0 : *Results<Equations>(in, index).Carried(first, row);
  const Four sums = Multiply<Element>(stage, tile, SharedMemory());
  if (own >= tile.sequences) return;
  const Results<Equations> results(in, index);
  linear ? results.PutLinear(first, sequence, row, sums)
         : results.PutLayer(first, sequence, row, sums, carried);
}

// A warp ends one sequence at a time, so that it writes neighbours. Inlined, it would take
// the small tiles' registers.
template <typename Element, typename Equations>
__device__ __noinline__ void RunLarge(const Stages& in, int index, const StepRow* rows, Tile tile) {
  TileMemory& memory = SharedMemory();
  const Stage& stage = in.at[index];
  const int first = tile.row + Lane() * 4, warp = threadIdx.x / kWarp;
  __syncthreads();  // The last tile's memory has been read.
  if (threadIdx.x < tile.sequences)
    memory.rows[threadIdx.x] = rows[tile.first_sequence + threadIdx.x];
  __syncthreads();
  for (int own = warp; own < tile.sequences; own += kWarps) {
    __pipeline_memcpy_async(&memory.carried[own][Lane()],
                            Results<Equations>(in, index).Carried(first, memory.rows[own]), 4);
  }
  LargeTile<Element>(memory).Multiply(stage, tile);
  if (first >= stage.weights.rows) return;
  const Results<Equations> results(in, index);
  const Four bias = *reinterpret_cast<const Four*>(stage.bias + first);
#pragma unroll 2
  for (int own = warp; own < tile.sequences; own += kWarps) {
    Four sums = memory.sums[own][Lane()];
    results.PutLayer(first, tile.first_sequence + own, StepRow(memory.rows[own]), sums += bias,
                     memory.carried[own][Lane()]);
  }
}

template <typename Element, typename Equations>
__device__ void RunStage(const Stages& in, int index, const StepRow* rows, int batch) {
  const int height = in.at[index].weights.rows;
  const int small = height / Stage::kGrain * batch / Stages::kTileSequences;
  const bool large = sizeof(Element) == 2 && in.at[index].layer != Stage::kLinear &&
                     small > kMostSmallTiles * gridDim.x;
  const int side = large ? kLarge : Stage::kGrain, down = (height + side - 1) / side;
  for (int nth = blockIdx.x; nth / down * side < batch; nth += gridDim.x) {
    const Tile tile{nth % down * side, nth / down * side, min(batch - nth / down * side, side)};
    if (!large) {
      RunSmall<Element, Equations>(in, index, rows, tile);
    } else if constexpr (sizeof(Element) == 2) {
      RunLarge<Element, Equations>(in, index, rows, tile);
    }
  }
}

__device__ void ScatterY(const Stages& in, int sequence, const StepRow& row) {
  VisitRow(in.y, sequence,
           [&]<typename T>(T* from) { Transfer(from, in.step.y.row<T>() + row.y, in.y.columns); });
}

// A job is one layer's h or c.
__device__ void Export(const Stages& in) {
  const StepArguments& step = in.step;
  const int parts = in.cell == Cell::kLstm ? 2 * in.layers : in.layers;
  ForEachJob(step.export_count * parts, [&](int job) {
    const StepExport wanted = step.exports[job / parts];
    const int part = job % parts;
    Transfer(StateOf(step, part < in.layers ? step.h : step.c, part % in.layers, wanted.row),
             step.exported + wanted.to + part * step.h.columns, step.h.columns);
  });
}

template <typename Element, typename Equations>
__global__ void __launch_bounds__(Stages::kThreads, 2) Step(const __grid_constant__ Stages in) {
  int total = 0;
  for (const int count : in.step.counts) total += count;
  if (total > Stages::kFewRows) {
    for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < total; at += gridDim.x * blockDim.x)
      in.rows[at] = in.step.rows[at];
    Barrier();
  }
  for (int step = 0, first = 0; first < total; first += in.step.counts[step++]) {
    const int batch = in.step.counts[step];
    const StepRow* rows = (total > Stages::kFewRows ? in.rows : in.few) + first;
    // Some warps wait for the host while the others wait for the GPU's memory.
    ForEachJob((in.count + 1) * batch, [&](int job) {
      const int sequence = job / (in.count + 1), part = job % (in.count + 1);
      part == 0 ? GatherX(in, sequence, rows[sequence])
                : GatherRest<Element>(in, in.at[part - 1], sequence, rows[sequence]);
    });
    for (int index = 0; index < in.count; ++index) {
      Barrier();
      RunStage<Element, Equations>(in, index, rows, batch);
    }
    if (!in.y.empty() || first + batch < total || in.step.export_count > 0) Barrier();
    if (!in.y.empty()) ForEachJob(batch, [&](int job) { ScatterY(in, job, rows[job]); });
  }
  Export(in);
}

}  // namespace

const void* StagesKernel(DType precision, Cell cell) {
  return rows::VisitType(precision, [&]<typename Element>(Element) {
    using F = Squash<sizeof(Element) == 4>;
    return reinterpret_cast<const void*>(cell == Cell::kLstm  ? Step<Element, Lstm<F>>
                                         : cell == Cell::kGru ? Step<Element, Gru<F, Cell::kGru>>
                                                              : Step<Element, PlainRnn<F>>);
  });
}

}  // namespace rondo::cuda

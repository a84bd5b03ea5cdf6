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

// Up to so many, the gathering reads the rows from the host, which saves a barrier.
constexpr int kFewRows = 64;

__device__ void Barrier() { cooperative_groups::this_grid().sync(); }

// The grid's warps share out so many jobs.
__device__ void ForEachJob(int count, const auto& work) {
  for (int job = threadIdx.x / kWarp * gridDim.x + blockIdx.x; job < count;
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

// One stage of one step.
template <typename Element>
class StageRun {
 public:
  __device__ StageRun(const Stages& in, int index, const StepRow* rows, int batch)
      : in_(in), stage_(in.at[index]), rows_(rows), batch_(batch), last_(index + 1 == in.count) {}

  __device__ void Run(TileMemory& memory) const {
    const int small = stage_.weights.rows / Stage::kGrain * batch_ / Stages::kTileSequences;
    if constexpr (sizeof(Element) == 2) {
      if (stage_.layer != Stage::kLinear && small > 3 * gridDim.x)
        return ForEachTile(kLarge, kLarge, [&](const Tile& tile) { RunLarge(tile, memory); });
    }
    ForEachTile(Stage::kGrain, Stages::kTileSequences,
                [&](const Tile& tile) { RunSmall(tile, memory); });
  }

 private:
  __device__ void ForEachTile(int rows, int sequences, const auto& work) const {
    const int down = (stage_.weights.rows + rows - 1) / rows;
    for (int nth = blockIdx.x; nth / down * sequences < batch_; nth += gridDim.x) {
      const int first = nth / down * sequences;
      work(Tile{nth % down * rows, first, min(batch_ - first, sequences)});
    }
  }

  __device__ void RunSmall(const Tile& tile, TileMemory& memory) const {
    const int row = tile.row + threadIdx.x % kQuads * 4;
    const int sequence = tile.first_sequence + threadIdx.x / kQuads;
    const float carried = CarriedBy(row, sequence);
    const Four sums = Multiply<Element>(stage_, tile, memory);
    if (sequence >= batch_) return;
    if (stage_.layer == Stage::kLinear) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (row + i < stage_.outputs) Put(sequence, row + i, sums[i]);
      }
      return;
    }
    VisitCell<Element>(
        in_.cell, [&](const auto& equations) { Advance(equations, row, sequence, sums, carried); });
  }

  // A warp ends one sequence at a time, so that it writes neighbours.
  __device__ void RunLarge(const Tile& tile, TileMemory& memory) const {
    constexpr int kEach = kLarge / 2 / kWarps;
    LargeTile<Element> product(stage_, tile, memory);
    const int row = tile.row + Lane() * 4, own = threadIdx.x / kWarp * kEach;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int first = tile.first_sequence + half * kLarge / 2 + own;
      float carried[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) carried[i] = CarriedBy(row, first + i);
      product.Publish(half);
      if (row >= stage_.weights.rows) continue;
      const Four bias = *reinterpret_cast<const Four*>(stage_.bias + row);
      VisitCell<Element>(in_.cell, [&](const auto& equations) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          Four sums = memory.half[own + i][Lane()];
          if (first + i < batch_) Advance(equations, row, first + i, sums += bias, carried[i]);
        }
      });
    }
  }

  // An LSTM's c or a GRU's h from before the step, for the unit whose rows begin at `row`.
  __device__ float CarriedBy(int row, int sequence) const {
    if (stage_.layer == Stage::kLinear || SlotsOf(in_.cell) == 1 || sequence >= batch_ ||
        row / 4 >= stage_.outputs) {
      return 0;
    }
    const Matrix& state = in_.cell == Cell::kLstm ? in_.step.c : in_.step.h;
    return StateOf(in_.step, state, stage_.layer, rows_[sequence].from)[row / 4];
  }

  // Turns the sums of four rows, from `row` on, into a layer's results for one sequence.
  template <typename Equations>
  __device__ void Advance(const Equations& equations, int row, int sequence, const Four& sums,
                          float carried) const {
    constexpr int kSlots = SlotsOf(Equations::kCell);
    const StepArguments& step = in_.step;
    const int to = rows_[sequence].to;
#pragma unroll
    for (int first = 0; first < 4; first += kSlots) {
      const int unit = (row + first) / kSlots;
      if (unit >= stage_.outputs) break;
      typename Equations::Slots slots;
#pragma unroll
      for (int i = 0; i < kSlots; ++i) slots[i] = sums[first + i];
      UnitState state = {carried, carried};
      Put(sequence, unit, equations.Advance(0, slots, state));
      StateOf(step, step.h, stage_.layer, to)[unit] = state.h;
      if (Equations::kCell == Cell::kLstm) StateOf(step, step.c, stage_.layer, to)[unit] = state.c;
    }
  }

  __device__ void Put(int sequence, int output, float value) const {
    if (stage_.activated) value = rows::Activated(stage_.activation, value);
    const bool direct = last_ && in_.y.empty();
    const Matrix& matrix = direct ? in_.step.y : last_ ? in_.y : (&stage_)[1].operand;
    const int64_t at = (direct ? rows_[sequence].y : sequence * matrix.stride) + output;
    VisitRow(matrix, 0, [&](auto* to) { to[at] = value; });
  }

  const Stages& in_;
  const Stage& stage_;
  const StepRow* rows_;
  int batch_;
  bool last_;
};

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

template <typename Element>
__global__ void __launch_bounds__(Stages::kThreads, 2) Step(const __grid_constant__ Stages in) {
  __shared__ TileMemory memory;
  int total = 0;
  for (const int count : in.step.counts) total += count;
  for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < total; at += gridDim.x * blockDim.x)
    in.rows[at] = in.step.rows[at];
  if (total > kFewRows) Barrier();
  for (int step = 0, first = 0; first < total; first += in.step.counts[step++]) {
    const int batch = in.step.counts[step];
    const StepRow* rows = in.rows + first;
    const StepRow* known = first == 0 && total <= kFewRows ? in.step.rows : rows;
    ForEachJob((in.count + 1) * batch, [&](int job) {
      const int sequence = job % batch;
      job < batch ? GatherX(in, sequence, known[sequence])
                  : GatherRest<Element>(in, in.at[job / batch - 1], sequence, known[sequence]);
    });
    for (int index = 0; index < in.count; ++index) {
      Barrier();
      StageRun<Element>(in, index, rows, batch).Run(memory);
    }
    if (!in.y.empty() || first + batch < total || in.step.export_count > 0) Barrier();
    if (!in.y.empty()) ForEachJob(batch, [&](int job) { ScatterY(in, job, rows[job]); });
  }
  Export(in);
}

}  // namespace

const void* StagesKernel(DType precision) {
  return rows::VisitType(precision, []<typename Element>(Element) {
    return reinterpret_cast<const void*>(Step<Element>);
  });
}

}  // namespace rondo::cuda

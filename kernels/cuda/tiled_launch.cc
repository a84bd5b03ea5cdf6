#include "kernels/cuda/tiled_launch.h"

#include <array>
#include <ranges>

#include "base/library.h"
#include "kernels/cuda/configuration.h"
#include "kernels/cuda/planner.h"

namespace rondo::cuda {
namespace {

// Below it, the factor that makes bytes would overflow.
constexpr float kLeastPeak = 1e-30F;

// A dimension of a tensor in global memory. The first is of bytes, side by side.
struct Dimension {
  int64_t size, stride, in_box;
};

template <size_t kRank>
CUtensorMap Describe(Context& context, void* data, const std::array<Dimension, kRank>& dimensions) {
  std::array<cuuint64_t, kRank> sizes, strides;
  std::array<cuuint32_t, kRank> box, steps;
  for (const auto [at, dimension] : std::views::enumerate(dimensions)) {
    sizes[at] = dimension.size, strides[at] = dimension.stride;
    box[at] = dimension.in_box, steps[at] = 1;
  }
  CUtensorMap map{};
  const Result<CUresult> status =
      RONDO_CALL_IN("libcuda.so.1", cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                    kRank, data, sizes.data(), strides.data() + 1, box.data(), steps.data(),
                    CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  context.Record(status.and_then([](CUresult result) -> Status {
    if (result == CUDA_SUCCESS) return {};
    return Fail(Code::kInternal, "cuTensorMapEncodeTiled failed with {}", int{result});
  }));
  return map;
}

int64_t WholeSlices(int depth, DType type) {
  return int64_t{SlicesOf(depth, type)} * kSliceBytes / SizeOf(type);
}

}  // namespace

TiledLaunch::TiledLaunch(Context& context, const Tiling& tiling, const Recurrence& sizes,
                         const Window& window)
    : context_(context),
      window_(window),
      hidden_(sizes.hidden),
      arguments_{.problem = sizes.problem,
                 .tiling = tiling,
                 .batch = sizes.batch,
                 .steps = sizes.steps,
                 .operand_stride = static_cast<int>(
                     WholeSlices(sizes.problem.depth(), sizes.problem.operand_type()))} {}

int64_t TiledLaunch::bias_rows() const {
  const int rows = TilesOf(arguments_.problem)[arguments_.tiling.tile].rows;
  return int64_t{Ceil(arguments_.batch, rows)} * (kWarpgroup / kWarp);
}

void TiledLaunch::Add(Direction memory, const Factors& factors) {
  const Problem& problem = arguments_.problem;
  const int64_t batch = arguments_.batch, tokens = window_.tokens();
  TiledDirection& to = arguments_.directions[directions_.size()];
  Prepared& own = directions_.emplace_back(factors);
  own.h = Padded({memory.h, DType::kF32, batch, hidden_}, Use::kBoth);
  memory.h = own.h.row();
  if (problem.cell == Cell::kLstm)
    memory.c = Padded({memory.c, DType::kF32, batch, hidden_}, Use::kBoth).row();
  if (problem.pass == Pass::kForward) {
    memory.y = Padded({memory.y, factors.x.type, tokens, hidden_}, Use::kWritten).data;
  } else {
    memory.dy =
        Padded({const_cast<float*>(memory.dy), DType::kF32, tokens, hidden_}, Use::kRead).row();
  }
  if (arguments_.tiling.input_slices > 0) own.factors.x = Padded(factors.x, Use::kRead);
  own.operands = OperandIsOnTape(problem.cell, problem.pass)
                     ? Matrix{memory.slots, problem.operand_type(), tokens, problem.depth()}
                     : Allocate(problem.operand_type(), {2 * batch, arguments_.operand_stride});
  own.counters =
      Allocate(DType::kI32, {Ceil(batch, kProductRows), problem.turns(arguments_.steps)});
  to = {.memory = memory, .operands = own.operands.data, .counters = own.counters.row<int>()};
  if (problem.phases() > 1) to.between = Allocate(DType::kF32, {2 * batch, problem.padded}).row();
  if (problem.precision != DType::kI8) return;
  arguments_.inputs = static_cast<int>(factors.x.columns);
  own.x_bytes = Allocate(DType::kI8, {tokens, WholeSlices(arguments_.inputs, DType::kI8)})
                    .Columns(0, arguments_.inputs);
  own.x_peaks = Allocate(DType::kF32, {tokens, 1});
  own.h_peaks = Allocate(DType::kF32, {tokens, 1});
  to.input_peaks = factors.input_peaks, to.recurrent_peaks = factors.recurrent_peaks;
  to.x_peaks = own.x_peaks.row(), to.h_peaks = own.h_peaks.row();
}

void TiledLaunch::ListAddresses(std::vector<const void*>& addresses) const {
  for (const Buffer& buffer : scratch_) addresses.push_back(buffer.data);
}

void TiledLaunch::Run(const int32_t* offsets) {
  for (const auto& [theirs, ours] : read_) {
    if (ours.columns > theirs.columns) context_.Zero(ours);
    context_.Copy(theirs, ours.Columns(0, theirs.columns));
  }
  for (const auto [from, to] : std::views::zip(directions_, arguments_.directions))
    Prepare(from, to);
  arguments_.offsets = offsets;

  const Tiling& at = arguments_.tiling;
  const void* kernel = TiledKernel(arguments_.problem, at.tile);
  const Configuration launch({.grid = dim3(at.blocks, directions_.size()),
                              .threads = kTiledThreads,
                              .shared_bytes = at.shared_bytes(),
                              .cluster_blocks = at.sharers,
                              .cooperative = true},
                             context_.stream());
  if (!context_.Record(
          RONDO_CUDA(cudaFuncSetAttribute, kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                     static_cast<int>(context_.properties().sharedMemPerBlockOptin)))) {
    return;
  }
  context_.Record(launch.Launch(kernel, &arguments_));
  for (const auto& [theirs, ours] : written_)
    context_.Copy(ours.Columns(0, theirs.columns), theirs);
}

Matrix TiledLaunch::Allocate(DType type, Extent extent) {
  return scratch_.emplace_back(context_.Allocate(type, extent));
}

Matrix TiledLaunch::Padded(const Matrix& matrix, Use use) {
  const int64_t columns = RoundUp(matrix.columns, kUnitGroup);
  if (columns == matrix.columns && reinterpret_cast<uintptr_t>(matrix.data) % kPacketBytes == 0)
    return matrix;
  const Matrix ours = Allocate(matrix.type, {matrix.rows, columns});
  if (use != Use::kWritten) read_.emplace_back(matrix, ours);
  if (use != Use::kRead) written_.emplace_back(matrix, ours);
  return ours;
}

void TiledLaunch::Prepare(const Prepared& from, TiledDirection& to) {
  const Problem& problem = arguments_.problem;
  const Matrix operands = from.operands.Columns(0, problem.depth());
  const Matrix first = operands.Rows(0, from.h.rows);
  Matrix x = from.factors.x;
  if (from.counters.columns > 1) context_.Zero(from.counters);
  if (problem.precision == DType::kI8) {
    context_.Zero(from.h_peaks);
    const auto quantize = [&](const Matrix& values, float least, const Matrix& bytes,
                              float* peaks) {
      if (!context_.ok()) return;
      context_.Record(RONDO_CUDA(LaunchQuantize, values, least, bytes, peaks, context_.stream()));
    };
    quantize(from.h, 1, first, from.h_peaks.row());
    quantize(std::exchange(x, from.x_bytes), kLeastPeak, from.x_bytes, from.x_peaks.row());
  } else if (problem.pass == Pass::kForward) {
    context_.Copy(from.h, first);
    if (to.memory.operands != nullptr) {
      context_.Copy(from.h, {to.memory.operands, DType::kBF16, first.rows, first.columns,
                             first.columns * problem.phases()});
    }
  }
  to.operand = DescribeRows(operands);
  to.recurrent_weights = DescribeWeights(from.factors.recurrent);
  if (arguments_.tiling.input_slices == 0) return;
  to.x = DescribeRows(x);
  to.input_weights = DescribeWeights(from.factors.input);
}

CUtensorMap TiledLaunch::DescribeRows(const Matrix& rows) {
  const int64_t size = SizeOf(rows.type);
  const Tiling& at = arguments_.tiling;
  return Describe<2>(context_, rows.data,
                     {{{rows.columns * size, 1, kSliceBytes},
                       {rows.rows, rows.stride * size, at.rows / at.sharers}}});
}

// The tensor cores give a lane two of every eight columns. So forward a box has its rows by gate,
// then by pair of a group, then by group, and each lane gets all gates of one whole group.
CUtensorMap TiledLaunch::DescribeWeights(const Matrix& weights) {
  const Problem& problem = arguments_.problem;
  const int64_t size = SizeOf(weights.type), row = weights.stride * size;
  const int64_t unit = weights.rows / problem.padded * row, gates = ColumnsPerUnit(problem);
  const Dimension bytes{weights.columns * size, 1, kSliceBytes};
  const Dimension groups{problem.padded / kUnitGroup, kUnitGroup * unit, kQuadUnits / kUnitGroup};
  if (problem.pass == Pass::kBackward) {
    return Describe<5>(context_, weights.data,
                       {{bytes, {kUnitGroup, unit, kUnitGroup}, groups, {1, row, 1}, {1, row, 1}}});
  }
  return Describe<5>(context_, weights.data,
                     {{bytes,
                       {2, unit, 2},
                       groups,
                       {kUnitGroup / 2, 2 * unit, kUnitGroup / 2},
                       {gates, row, gates}}});
}

}  // namespace rondo::cuda

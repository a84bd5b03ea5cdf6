#include "kernels/cuda/tiled_plans.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

namespace rondo::cuda {
namespace {

// What a ring holds beside resident weights: enough to cover the cache's latency.
constexpr int kRowRingBytes = 48 << 10, kWeightRingBytes = 48 << 10, kLeastStages = 3;

int RingRoom(const Tiling& at, const Capacity& capacity) {
  return capacity.shared_bytes - Tiling::kAlignment - at.row_ring();
}

Tiling Streaming(Tiling at, const Capacity& capacity) {
  at.row_stages = at.weight_stages =
      std::min(RingRoom(at, capacity) / (at.row_bytes() + at.weight_bytes), kMaxStages);
  return at;
}

Tiling WithResidentWeights(Tiling at, const Capacity& capacity) {
  const auto stages = [](int bytes, int slot) {
    return std::clamp(bytes / slot, kLeastStages, kMaxStages);
  };
  const int room = RingRoom(at, capacity) - stages(kRowRingBytes, at.row_bytes()) * at.row_bytes();
  const int slots = room / at.weight_bytes;
  const bool streams = at.input_slices > 0 || at.state_slices >= slots;
  at.weight_stages = streams ? stages(kWeightRingBytes, at.weight_bytes) : 1;
  at.resident = std::min(slots - at.weight_stages, at.state_slices);
  const int left = RingRoom(at, capacity) - (at.weight_stages + at.resident) * at.weight_bytes;
  at.row_stages = stages(left, at.row_bytes());
  return at;
}

// All costs are in cycles of an H100, fitted to `bench gpu --plans`. These rates are in bytes a
// cycle.
constexpr double kSharedRate = 143, kBlockRate = 64, kCacheRate = 7260;
constexpr double kLeastSliceCycles = 150, kLoadCycles = 765;
// Blocks that change their tile seldom read the same bytes at once.
constexpr double kDriftCost = 1.28;
constexpr double kJobCycles = 1850, kBeginCycles = 3960, kExchangeCycles = 3400;
constexpr double kCellCycles = 154;
// For each unit of each row.
constexpr double kForwardCycles = 0.912, kInt8Cycles = 1.81, kBackwardCycles = 1.68;

double SliceCycles(const Tiling& at, const Tile& tile, int busy, bool resident) {
  const double weights = resident ? 0 : at.weight_bytes;
  const double products = static_cast<double>(tile.rows) / kProductRows;
  const double tensor = products * at.weight_bytes / 64;
  const double shared =
      products * (kProductRows * kSliceBytes + at.weight_bytes) + at.row_bytes() + weights;
  const double loaded = (static_cast<double>(at.row_bytes()) / at.sharers + weights) *
                        (at.blocks % at.across == 0 ? 1 : kDriftCost);
  const int stages = resident ? at.row_stages : std::min(at.row_stages, at.weight_stages);
  return std::max({tensor, shared / kSharedRate, loaded / std::min(kBlockRate, kCacheRate / busy),
                   kLoadCycles / std::max(stages - 1, 1), kLeastSliceCycles});
}

// Near the largest of some costs, and more where others come close to it.
double Overlapped(std::initializer_list<double> costs) {
  double sum = 0;
  for (const double cost : costs) sum += cost * cost * cost * cost;
  return std::sqrt(std::sqrt(sum));
}

double TiledCycles(const Workload& work, const Tiling& at) {
  const Problem& problem = work.problem;
  const Tile tile = TilesOf(problem)[at.tile];
  const int jobs = Ceil(work.batch, tile.rows) * at.across;
  const int busy = std::min(jobs, at.blocks) * work.directions;
  const double streamed = SliceCycles(at, tile, busy, false);
  const double state =
      at.resident * SliceCycles(at, tile, busy, true) + (at.state_slices - at.resident) * streamed;
  const double product = at.input_slices * streamed + state;
  const double per_unit = problem.pass == Pass::kBackward   ? kBackwardCycles
                          : problem.precision == DType::kI8 ? kInt8Cycles
                                                            : kForwardCycles;
  const double cell =
      kCellCycles + per_unit * tile.rows * tile.units * (1 + SlotsOf(problem.cell)) / 5;
  // Spare blocks gain nothing where all that they could do early is to begin loading.
  const double least = at.input_slices + at.resident > 0 ? 0 : 1;
  const double share = std::max(static_cast<double>(jobs) / at.blocks, least);
  const double weights = static_cast<double>(at.input_slices + at.state_slices - at.resident) *
                         at.weight_bytes * at.across * work.directions;
  // Both halves of the cache keep a copy of what all blocks come to read.
  const bool cached = weights * (at.blocks % at.across == 0 ? 1 : 2) <= kCachedWeightBytes;
  // A band's way to its next turn, the tensor cores, the two warpgroups, and the GPU's memory.
  const double turn =
      Overlapped({state + cell + kExchangeCycles, share * (product + kJobCycles),
                  share * (product + cell + kBeginCycles) / 2, cached ? 0 : weights / kMemoryRate});
  // A cluster starts later, which its sharing soon makes up for.
  const double start = 8500 + product + (at.sharers > 1 && work.steps == 1 ? 2500 : 0);
  return problem.phases() * turn + start / static_cast<double>(work.steps);
}

// Tries all blocks that there are, and fewer that each keep to one part of the weights.
void AddPlans(const Workload& work, const Capacity& capacity, Tiling at, std::vector<Plan>& plans) {
  const int clusters = at.sharers == 1 ? capacity.multiprocessors : capacity.clusters[at.sharers];
  const int64_t jobs = int64_t{Ceil(work.batch, TilesOf(work.problem)[at.tile].rows)} * at.across;
  const int64_t room = int64_t{clusters} / work.directions * at.sharers;
  const int64_t most = std::min(room, jobs * work.problem.turns(static_cast<int>(work.steps)));
  const int64_t in_bands = most / at.across * at.across;
  for (const int64_t blocks : std::set{most, in_bands, std::min(in_bands, jobs)}) {
    if (blocks == 0) continue;
    at.blocks = static_cast<int>(blocks);
    const auto add = [&](const Tiling& whole) {
      plans.push_back({whole, TiledCycles(work, whole)});
    };
    add(Streaming(at, capacity));
    if (blocks % at.across == 0 && work.steps > 1) add(WithResidentWeights(at, capacity));
  }
}

}  // namespace

std::vector<Plan> TiledPlans(const Workload& work, const Capacity& capacity) {
  const Problem& problem = work.problem;
  if (!capacity.hopper || problem.precision == DType::kF32) return {};
  const DType type = problem.operand_type();
  std::vector<int> input_slices;
  if (type != DType::kI8) input_slices.push_back(0);
  // The copy engine takes rows that begin at multiples of 16 bytes.
  if (problem.pass == Pass::kForward && (type == DType::kI8 || work.inputs % kUnitGroup == 0))
    input_slices.push_back(SlicesOf(work.inputs, type));
  std::vector<Plan> plans;
  for (const auto [index, tile] : std::views::enumerate(TilesOf(problem))) {
    if (tile.rows - kProductRows >= work.batch) continue;
    const int tiles = Ceil(problem.padded, tile.units);
    for (const auto [sharers, inputs] :
         std::views::cartesian_product(std::array{1, 2, 4}, input_slices)) {
      if (sharers > tiles) continue;
      AddPlans(work, capacity,
               {.tile = static_cast<int>(index),
                .across = RoundUp(tiles, sharers),
                .sharers = sharers,
                .rows = std::min(tile.rows, RoundUp(work.batch, kSwizzledRows * sharers)),
                .input_slices = inputs,
                .state_slices = SlicesOf(problem.depth(), type),
                .weight_bytes = tile.units * ColumnsPerUnit(problem) * kSliceBytes,
                .has_scales = type == DType::kI8},
               plans);
    }
  }
  return plans;
}

}  // namespace rondo::cuda

#include "kernels/cuda/tiled_plans.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace rondo::cuda {
namespace {

// What a ring holds beside resident weights: enough to cover the cache's latency.
constexpr int kRowRingBytes = 48 << 10, kWeightRingBytes = 48 << 10, kLeastStages = 3;

constexpr int RoundUp(int64_t count, int size) { return Ceil(count, size) * size; }

int RingRoom(const Capacity& capacity) {
  return capacity.shared_bytes - Tiling::kAlignment - Tiling::kBarrierBytes;
}

Tiling Streaming(Tiling at, const Capacity& capacity) {
  at.row_stages = at.weight_stages =
      std::min(RingRoom(capacity) / (at.row_bytes() + at.weight_bytes), kMaxStages);
  return at;
}

Tiling WithResidentWeights(Tiling at, const Capacity& capacity) {
  const auto stages = [](int bytes, int slot) {
    return std::clamp(bytes / slot, kLeastStages, kMaxStages);
  };
  const int room = RingRoom(capacity) - stages(kRowRingBytes, at.row_bytes()) * at.row_bytes();
  const int slots = room / at.weight_bytes;
  const bool streams = at.input_slices > 0 || at.state_slices >= slots;
  at.weight_stages = streams ? stages(kWeightRingBytes, at.weight_bytes) : 1;
  at.resident = std::min(slots - at.weight_stages, at.state_slices);
  const int left = RingRoom(capacity) - (at.weight_stages + at.resident) * at.weight_bytes;
  at.row_stages = stages(left, at.row_bytes());
  return at;
}

// All costs are in cycles of an H100, fitted to `bench gpu --plans`.
double SliceCycles(const Tiling& at, const Tile& tile, int busy, bool resident) {
  const double weights = resident ? 0 : at.weight_bytes;
  const double products = static_cast<double>(tile.rows) / kProductRows;
  const double tensor = products * at.weight_bytes / 64;
  const double shared =
      (products * (kProductRows * kSliceBytes + at.weight_bytes) + at.row_bytes() + weights) / 128;
  const double cache =
      (static_cast<double>(at.row_bytes()) / at.sharers + weights) / std::min(60.0, 5700.0 / busy);
  return std::max({tensor, shared, cache, 130.0});
}

// A turn takes the longer of a band's way to the next turn, and all tiles' use of the blocks.
double TiledCycles(const Workload& work, const Tiling& at) {
  const Problem& problem = work.problem;
  const Tile tile = TilesOf(problem)[at.tile];
  const int jobs = Ceil(work.batch, tile.rows) * at.across;
  const int busy = std::min(jobs, at.blocks) * work.directions;
  const double streamed = SliceCycles(at, tile, busy, false);
  const double state =
      at.resident * SliceCycles(at, tile, busy, true) + (at.state_slices - at.resident) * streamed;
  const double product = at.input_slices * streamed + state;
  const double per_unit =
      (problem.pass == Pass::kForward ? 0.1 : 0.2) * (1 + SlotsOf(problem.cell));
  const double cell = 500 + per_unit * tile.rows * tile.units;
  const double share = static_cast<double>(jobs) / at.blocks;
  const double turn =
      std::max({state + cell + 2500, share * product, share * (product + cell + 1000) / 2});
  return problem.phases() * turn + (12'000 + product) / static_cast<double>(work.steps);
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
    if (blocks % at.across == 0) add(WithResidentWeights(at, capacity));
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
                .weight_bytes = tile.units * ColumnsPerUnit(problem) * kSliceBytes},
               plans);
    }
  }
  return plans;
}

}  // namespace rondo::cuda

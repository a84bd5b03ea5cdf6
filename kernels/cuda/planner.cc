#include "kernels/cuda/planner.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "kernels/cuda/tiled_plans.h"

namespace rondo::cuda {
namespace {

// All costs are in cycles of an H100, fitted to `bench gpu --plans`.
constexpr double kLaunchCycles = 12'000;  // With loading the weights.

double ProductCycles(const Problem& problem, const Geometry& at) {
  const Patch patch = PatchesOf(problem.operand_type())[at.patch];
  const int warps = at.row_warps * at.splits;
  const int sharing = Ceil(warps, 4);  // Warps on one scheduler.
  const double size = patch.rows * patch.depth;
  if (patch.in_tf32) {
    const double tensor = std::max(sharing * 34.0, 47.0) * size / 128;
    return Ceil(at.columns, 8) * (27 + tensor + warps * patch.depth * 0.18);
  }
  if (problem.precision == DType::kF32) {
    return at.columns * std::max(sharing * (size / 32 + 40), size / 32 + 110) *
           (1 + 0.6 / patch.rows) * (1 + 0.012 * at.splits);
  }
  const double loads = warps * patch.depth / 8.0;
  const double tensor = std::max(sharing * 6.05, 12.0) * size / 256 + loads / 4;
  const double shared = at.weights_bytes > 0 ? loads + at.weights_bytes / 100.0 : 0;
  return Ceil(at.columns, 8) * (60 + std::max(tensor, shared));
}

// A step of one team: the longer of a tile's round trip and all tiles' use of the busiest part.
double PersistentCycles(const Problem& problem, const Geometry& at) {
  const double product = ProductCycles(problem, at);
  const double bytes = at.blocks * at.slice_bytes;
  const int additions = Ceil(at.splits, SplitsAtOnce(problem.sums_per_unit()));
  const double cell = 160 + 0.7 * at.units * at.columns + 45 * additions;
  double trip = 50;
  double cell_job = 0;  // With its loads, its stores and its part in the exchange.
  double link = 0;
  if (at.exchange == Exchange::kCluster) {
    link = (bytes - at.slice_bytes) / 15;
    trip = 260 + 8 * at.blocks + link;
    cell_job =
        (problem.pass == Pass::kForward ? 480 : 630) + 2.3 * at.units * at.columns + 10 * at.blocks;
  } else if (at.fetcher == Fetcher::kIdleWarps) {
    trip = 1500 + bytes / 52;
    cell_job = cell + 760;
    link = 750 + bytes / 29;
  } else if (at.exchange == Exchange::kGrid) {
    trip = at.tiles == 1 ? 1100 + bytes / 35 : 2050 + bytes / 52;
    cell_job = at.fetcher == Fetcher::kCopyEngine ? std::max(cell + 850 + bytes / 35, 2000.0)
                                                  : cell + 1400 + bytes / 35;
  }
  // The f32 products take the issue slots that the cell needs too.
  const double clash = problem.precision != DType::kF32 ? 0
                       : kWidePatches[at.patch].in_tf32 ? 0.17
                                                        : 0.65;
  const double job = std::max({product + clash * cell_job, cell_job, link});
  return problem.phases() * std::max(product + cell + trip, at.tiles > 1 ? at.tiles * job : 0);
}

// Blocks on one multiprocessor share its tensor cores, and hide each other's latency.
double SoloCycles(const Workload& work, const Capacity& capacity) {
  const int units = RoundUp(work.problem.padded, kQuadDepth);
  const int blocks = Ceil(work.batch * work.directions, capacity.multiprocessors);
  const int together = std::min(blocks, units <= 64 ? 3 : 1);
  const double step = 210 + together * (20 + Ceil(units, 64) * units * 1.5);
  return Ceil(blocks, together) * (step + kLaunchCycles / 2 / static_cast<double>(work.steps));
}

// Each block reads its weights, and its sequences' x and h.
double SingleCycles(const Workload& work, const Capacity& capacity, int units) {
  const int blocks = Ceil(work.problem.padded, units) * Ceil(work.batch, kSingleSequences);
  const double bytes = 8.0 * units * (work.inputs + work.problem.padded);
  const double each = static_cast<double>(blocks) * work.directions / capacity.multiprocessors;
  return 10'000 + bytes / 25 + each * (4400 + bytes / 35);
}

double StepwiseCycles(const Workload& work, const Capacity& capacity) {
  const Problem& problem = work.problem;
  const double weights = static_cast<double>(problem.filled_rows()) * problem.depth();
  const double rate =
      std::max(capacity.multiprocessors, 1) * (problem.precision == DType::kF32 ? 80 : 1200);
  const double bytes = weights * SizeOf(problem.precision);
  const double product =
      weights * work.batch / rate + bytes / (bytes > kCachedWeightBytes ? kMemoryRate : 3000);
  const double cell = static_cast<double>(work.batch) * problem.padded * 64 / 1500;
  return work.directions *
         (problem.phases() * (8000 + product + cell) + 6000 / static_cast<double>(work.steps));
}

// Fills in the sizes, for the smallest patch of each height and number of splits that fits.
std::vector<Geometry> Complete(const Problem& problem, const Capacity& capacity, Geometry at) {
  const DType type = problem.operand_type();
  const auto size = static_cast<int>(SizeOf(type));
  const int rows = at.units * problem.sums_per_unit();
  // A block's rows start at a fragment.
  if (at.blocks > 1 && size == 2 && rows % 16 != 0) return {};
  std::vector<Geometry> fitting;
  for (const auto [index, patch] : std::views::enumerate(PatchesOf(type))) {
    at.patch = static_cast<int>(index);
    at.row_warps = Ceil(rows, patch.rows);
    at.splits = Ceil(problem.depth(), patch.depth);
    if (at.row_warps * at.splits > kProductWarps || !CanHold(patch, type, capacity.hopper))
      continue;
    // A plain RNN's whole memory passes through the product, where a bias would add up.
    if (patch.in_tf32 && (at.columns < 3 || Gates(problem.cell) == 1)) continue;
    // An odd stride keeps the exact f32 product's lanes in different banks.
    at.column_stride = size == 4 && !patch.in_tf32 && at.columns > 2 ? at.columns | 1 : at.columns;
    at.slice_bytes = at.units * problem.sends_per_unit() * size * at.column_stride;
    at.row_stride =
        at.row_warps * patch.rows + 4;  // The padding spreads a warp's columns over banks.
    // The tensor cores read up to 7 packets past the end.
    at.operand_bytes =
        std::max(at.blocks * at.slice_bytes, at.splits * patch.depth * size * at.column_stride) +
        8 * kPacketBytes;
    const int at_once = SplitsAtOnce(problem.sums_per_unit());
    at.sums_bytes = RoundUp(at.splits, at_once) * at.columns * at.row_stride * 4;
    at.weights_bytes =
        at.row_warps * at.splits * patch.rows * SharedDepth(patch, type, capacity.hopper) * size;
    const bool wasteful = !fitting.empty() && fitting.back().splits == at.splits &&
                          fitting.back().row_stride == at.row_stride &&
                          fitting.back().row_warps == at.row_warps &&
                          PatchesOf(type)[fitting.back().patch].in_tf32 == patch.in_tf32;
    if (SharedLayout(at).end <= capacity.shared_bytes && !wasteful) fitting.push_back(at);
  }
  return fitting;
}

// Adds a plan for each number of tiles, with the batch spread over as many teams as run at once.
void AddPlans(const Workload& work, const Capacity& capacity, Geometry at,
              std::vector<Plan>& plans) {
  const int resident = at.exchange == Exchange::kCluster ? capacity.clusters[at.blocks]
                                                         : capacity.multiprocessors / at.blocks;
  const int teams = resident / work.directions;
  if (teams == 0) return;
  const int share = Ceil(work.batch, teams);
  const bool idle = at.fetcher == Fetcher::kIdleWarps;
  const int most = at.exchange == Exchange::kBlock ? 1 : idle ? kIdleTiles : kMaxTiles;
  for (at.tiles = idle ? 2 : 1; at.tiles <= std::min(share, most); ++at.tiles) {
    if (at.exchange == Exchange::kGrid && capacity.hopper && at.tiles > kIdleTiles)
      at.fetcher = Fetcher::kCopyEngine;
    for (int widest = (kCellThreads - idle * kIdleThreads) / at.units; widest > 0; widest /= 2) {
      const int waves = Ceil(share, int64_t{at.tiles} * widest);
      at.columns = Ceil(share, int64_t{at.tiles} * waves);
      const std::vector<Geometry> fitting = Complete(work.problem, capacity, at);
      const int needed = Ceil(work.batch, at.sequences());
      for (const Geometry& whole : fitting) {
        // Only the blocks of a grid wait for others that the hardware does not start together.
        plans.push_back(
            {Persistent{whole, at.exchange == Exchange::kGrid ? std::min(needed, teams) : needed},
             waves * (PersistentCycles(work.problem, whole) +
                      (kLaunchCycles + whole.weights_bytes / 16.0) / work.steps)});
      }
      if (!fitting.empty()) break;
    }
  }
}

// With the passage of its results through memory.
double InputCycles(const Workload& work, const Capacity& capacity) {
  if (work.problem.pass == Pass::kBackward) return 0;
  const double results = static_cast<double>(work.batch) * work.problem.rows();
  const double weights = static_cast<double>(work.problem.rows()) * work.inputs;
  const double product = results * work.inputs / (1450.0 * std::max(capacity.multiprocessors, 1));
  return work.directions * (std::max(product, results / 600) +
                            (5000 + weights / 800) / static_cast<double>(work.steps));
}

void AddSinglePlans(const Workload& work, const Capacity& capacity, std::vector<Plan>& plans) {
  const int padded = work.problem.padded;
  const int depth = RoundUp(work.inputs, kQuadDepth) + RoundUp(padded, kQuadDepth);
  // It loads the input weights in packets.
  if (work.steps > 1 || work.inputs % kUnitGroup != 0 || depth > kMaxSingleDepth) return;
  if (work.batch > kMaxSingleBatch) return;
  for (const int units : {16, 32}) {
    const int blocks = Ceil(padded, units);
    if (blocks == 1 || (blocks <= kMaxClusterBlocks && capacity.clusters[blocks] > 0))
      plans.push_back({Single{units}, SingleCycles(work, capacity, units)});
  }
}

std::vector<Plan> UntiledPlans(const Workload& work, const Capacity& capacity) {
  std::vector<Plan> plans = {{Stepwise(), StepwiseCycles(work, capacity)}};
  const int padded = work.problem.padded;
  if (HasNarrowQuads(work.problem) && capacity.multiprocessors > 0) {
    if (padded <= kMaxSoloUnits) plans.push_back({Solo(), SoloCycles(work, capacity)});
    AddSinglePlans(work, capacity, plans);
  }
  for (const int units : {8, 16, 24, 32, 48, 64, 96, 128, 192, 256}) {
    const int blocks = Ceil(padded, units);
    if (blocks == 1) {
      AddPlans(work, capacity, {Exchange::kBlock, 1, padded}, plans);
      break;
    }
    if (blocks <= kMaxClusterBlocks)
      AddPlans(work, capacity, {Exchange::kCluster, blocks, units}, plans);
    for (const Fetcher fetcher : {Fetcher::kCellWarps, Fetcher::kIdleWarps}) {
      AddPlans(work, capacity,
               {.exchange = Exchange::kGrid, .blocks = blocks, .units = units, .fetcher = fetcher},
               plans);
    }
  }
  return plans;
}

}  // namespace

bool Plan::fuses_input() const {
  if (const auto* tiling = std::get_if<Tiling>(&way)) return tiling->input_slices > 0;
  return std::holds_alternative<Single>(way);
}

std::string_view Plan::kernel() const {
  constexpr std::array kWays = {"stepwise", "solo", "single", "", "tiled"};
  constexpr std::array kExchanges = {"block", "cluster", "grid"};
  const auto* persistent = std::get_if<Persistent>(&way);
  return persistent == nullptr ? kWays[way.index()]
                               : kExchanges[std::to_underlying(persistent->geometry.exchange)];
}

std::string Plan::Describe() const {
  std::string sizes;
  if (const auto* persistent = std::get_if<Persistent>(&way)) {
    const Geometry& at = persistent->geometry;
    sizes = Format(" of {} x {} units, {} x {} columns, {} teams, patch {} on {} x {}", at.blocks,
                   at.units, at.tiles, at.columns, persistent->teams, at.patch, at.row_warps,
                   at.splits);
    if (at.fetcher == Fetcher::kIdleWarps) sizes += ", idle warps fetch";
  } else if (const auto* single = std::get_if<Single>(&way)) {
    sizes = Format(" of {} units", single->units);
  } else if (const auto* at = std::get_if<Tiling>(&way)) {
    sizes = Format(" as tile {}, {} blocks by {}, {} + {} slices, {} resident, rings of {} and {}",
                   at->tile, at->blocks, at->sharers, at->input_slices, at->state_slices,
                   at->resident, at->row_stages, at->weight_stages);
  }
  return Format("{}{}: {:.0f} cycles", kernel(), sizes, cycles);
}

std::vector<Plan> RankPlans(const Workload& work, const Capacity& capacity) {
  std::vector<Plan> plans;
  if (work.problem.precision != DType::kI8) plans = UntiledPlans(work, capacity);
  std::ranges::copy(TiledPlans(work, capacity), std::back_inserter(plans));
  for (Plan& plan : plans) plan.cycles += plan.fuses_input() ? 0 : InputCycles(work, capacity);
  std::ranges::stable_sort(plans, {}, &Plan::cycles);
  for (auto [rank, plan] : std::views::enumerate(plans)) plan.rank = static_cast<int>(rank);
  return plans;
}

}  // namespace rondo::cuda

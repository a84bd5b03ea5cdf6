#include "kernels/cuda/planner.h"

#include <gtest/gtest.h>

#include <ranges>

namespace rondo::cuda {
namespace {

constexpr Capacity kHopper = {
    132, 227 << 10, true, {0, 0, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7}};
constexpr Capacity kAmpere = {108, 163 << 10};
constexpr Capacity kSlice = {14, 99 << 10};

// What the kernels take for granted. A plan that breaks one of these hangs or reads astray.
bool IsSound(const Workload& /*work*/, const Capacity& /*capacity*/, const auto& /*way*/) {
  return true;
}

bool IsSound(const Workload& work, const Capacity& capacity, const Persistent& plan) {
  const Geometry& at = plan.geometry;
  const Problem& problem = work.problem;
  const Patch patch = PatchesOf(problem.operand_type())[at.patch];
  const bool resident = at.exchange == Exchange::kGrid
                            ? plan.teams * at.blocks * work.directions <= capacity.multiprocessors
                            : at.blocks == 1 || capacity.clusters[at.blocks] > 0;
  const bool covers = at.blocks * at.units >= problem.padded &&
                      at.splits * patch.depth >= problem.depth() &&
                      at.row_warps * patch.rows >= at.units * problem.sums_per_unit();
  const bool fits = at.units * at.columns <= kCellThreads && at.tiles <= kMaxTiles &&
                    at.row_warps * at.splits <= kProductWarps &&
                    SharedLayout(at).end <= capacity.shared_bytes &&
                    CanHold(patch, problem.operand_type(), capacity.hopper);
  const bool aligned = (at.slice_bytes | at.operand_bytes | at.sums_bytes) % kPacketBytes == 0;
  const bool fetches =
      at.fetcher == Fetcher::kIdleWarps
          ? at.tiles > 1 && at.tiles <= kIdleTiles &&
                at.units * at.columns + kIdleThreads <= kCellThreads
          : at.fetcher == Fetcher::kCellWarps || (capacity.hopper && at.tiles > kIdleTiles);
  return resident && covers && fits && aligned && fetches && plan.teams > 0;
}

bool IsSound(const Workload& work, const Capacity& capacity, const Single& plan) {
  const int blocks = Ceil(work.problem.padded, plan.units);
  return work.steps == 1 && HasNarrowQuads(work.problem) &&
         RoundUp(work.inputs, kQuadDepth) + RoundUp(work.problem.padded, kQuadDepth) <=
             kMaxSingleDepth &&
         (blocks == 1 || capacity.clusters.at(blocks) > 0);
}

bool IsSound(const Workload& work, const Capacity& capacity, const Tiling& at) {
  const Tile tile = TilesOf(work.problem)[at.tile];
  const int room =
      at.sharers == 1 ? capacity.multiprocessors : capacity.clusters[at.sharers] * at.sharers;
  const bool resident = capacity.hopper && at.blocks > 0 && at.blocks * work.directions <= room;
  const bool covers = at.across * tile.units >= work.problem.padded && at.rows <= tile.rows &&
                      at.rows >= std::min<int64_t>(tile.rows, work.batch);
  const bool divides = at.blocks % at.sharers == 0 && at.across % at.sharers == 0 &&
                       at.rows % (kSwizzledRows * at.sharers) == 0 &&
                       (at.resident == 0 || at.blocks % at.across == 0);
  // A slot is released once the next has been issued.
  const bool streams = at.input_slices > 0 || at.resident < at.state_slices;
  const bool flows = at.row_stages > 1 && at.weight_stages > (streams ? 1 : 0) &&
                     std::max(at.row_stages, at.weight_stages) <= kMaxStages;
  // A product reads a whole tile's rows, however few were loaded.
  const int read = at.weight_ring() + (tile.rows - at.rows) * kSliceBytes + Tiling::kAlignment;
  const bool fits = at.shared_bytes() <= capacity.shared_bytes && read <= at.shared_bytes() &&
                    at.resident >= 0 && at.resident <= at.state_slices;
  return resident && covers && divides && flows && fits;
}

TEST(RankPlans, EveryPlanFitsItsGpu) {
  for (const auto [capacity, cell, precision, pass, padded, batch, steps, directions] :
       std::views::cartesian_product(std::array{kHopper, kAmpere, kSlice}, kCells,
                                     std::array{DType::kF32, DType::kF16, DType::kI8},
                                     std::array{Pass::kForward, Pass::kBackward},
                                     std::array{8, 24, 152, 384, 640, 1024, 1536, 2048, 4096},
                                     std::array{1, 33, 70, 5000}, std::array{1, 256},
                                     std::array{1, 2})) {
    if (precision == DType::kI8 && pass == Pass::kBackward) continue;
    const Workload work{{cell, precision, pass, padded}, batch, steps, directions, 80};
    for (const Plan& plan : RankPlans(work, capacity)) {
      const auto is_sound = [&](const auto& way) { return IsSound(work, capacity, way); };
      ASSERT_TRUE(std::visit(is_sound, plan.way)) << plan.Describe();
    }
  }
}

TEST(RankPlans, ALargeBatchTakesTilesOnHopperAlone) {
  for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
    const Workload work{{Cell::kLstm, DType::kF16, pass, 1024}, 2048, 64, 1, 1024};
    const Plan plan = RankPlans(work, kHopper)[0];
    EXPECT_EQ(plan.kernel(), "tiled");
    EXPECT_EQ(plan.fuses_input(), pass == Pass::kForward);
    EXPECT_NE(RankPlans(work, kAmpere)[0].kernel(), "tiled");
  }
}

TEST(RankPlans, WeightsStayAsCloseTogetherAsTheyFit) {
  const auto kernel = [](const Capacity& capacity, int padded) {
    return RankPlans({{Cell::kLstm, DType::kF16, Pass::kForward, padded}, 1, 256}, capacity)[0]
        .kernel();
  };
  EXPECT_EQ(kernel(kHopper, 64), "solo");
  EXPECT_EQ(kernel(kHopper, 512), "cluster");
  EXPECT_EQ(kernel(kHopper, 1024), "grid");
  EXPECT_EQ(kernel(kHopper, 2048), "grid");
  EXPECT_EQ(kernel(kHopper, 4096), "tiled");
  EXPECT_EQ(kernel(kAmpere, 512), "grid");
  EXPECT_EQ(kernel(kSlice, 1024), "stepwise");
}

}  // namespace
}  // namespace rondo::cuda

#include "kernels/cuda/planner.h"

#include <gtest/gtest.h>

#include <ranges>

namespace rondo::cuda {
namespace {

constexpr Capacity kHopper = {
    132, 227 << 10, true, {0, 0, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7}};
constexpr Capacity kAmpere = {108, 163 << 10};
constexpr Capacity kSlice = {14, 99 << 10};

// What the kernel takes for granted. A plan that breaks one of these hangs or reads astray.
void ExpectSound(const Workload& work, const Capacity& capacity, const Plan& plan) {
  if (!plan.geometry) return;
  const Geometry& at = *plan.geometry;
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
  ASSERT_TRUE(resident && covers && fits && aligned && plan.teams > 0) << plan.Describe();
}

TEST(RankPlans, EveryPlanFitsItsGpu) {
  for (const auto [capacity, cell, precision, pass, padded, batch, directions] :
       std::views::cartesian_product(std::array{kHopper, kAmpere, kSlice}, kCells,
                                     std::array{DType::kF32, DType::kF16},
                                     std::array{Pass::kForward, Pass::kBackward},
                                     std::array{8, 24, 152, 384, 640, 1024, 1536, 2048, 4096},
                                     std::array{1, 33, 5000}, std::array{1, 2})) {
    const Workload work{{cell, precision, pass, padded}, batch, 256, directions};
    for (const Plan& plan : RankPlans(work, capacity)) ExpectSound(work, capacity, plan);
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
  EXPECT_EQ(kernel(kHopper, 4096), "stepwise");
  EXPECT_EQ(kernel(kAmpere, 512), "grid");
  EXPECT_EQ(kernel(kSlice, 1024), "stepwise");
}

}  // namespace
}  // namespace rondo::cuda

// What the conformance suite cannot see from outside: every plan, races, and a GPU that is not ours
// alone.
#include <gtest/gtest.h>

#include <cmath>
#include <ranges>
#include <set>
#include <thread>
#include <utility>

#include "base/format.h"
#include "kernels/accuracy.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/planner.h"
#include "kernels/testing/backends.h"
#include "kernels/testing/runner.h"

namespace rondo::testing {
namespace {

using Case = std::tuple<Cell, DType>;

// Ragged, and of many rows that are cheap to solve.
Problem Batch(const StackSpec& spec, int64_t batch, int64_t steps) {
  Problem problem = Problem::Random(
      spec, std::array{steps, std::max<int64_t>(steps - 1, 1), std::max<int64_t>(steps / 2, 1)});
  problem.rows.resize(batch);
  for (int64_t row = 0; row < batch; ++row) problem.rows[row] = row % 3;
  return problem;
}

// Tells apart those plans of one kernel that synchronise or multiply in different ways.
int KindOf(const cuda::Plan& plan, DType precision) {
  if (const auto* persistent = std::get_if<cuda::Persistent>(&plan.way)) {
    const cuda::Geometry& at = persistent->geometry;
    return (at.tiles > 1) + 2 * cuda::PatchesOf(precision)[at.patch].in_tf32 +
           4 * std::to_underlying(at.fetcher);
  }
  const auto* tiling = std::get_if<cuda::Tiling>(&plan.way);
  if (const auto* single = std::get_if<cuda::Single>(&plan.way)) return single->units;
  if (tiling == nullptr) return 0;
  return (tiling->sharers > 1) + 2 * (tiling->resident > 0) + 4 * plan.fuses_input();
}

class CudaLayer : public BackendTest, public ::testing::WithParamInterface<Case> {
 protected:
  void SetUp() override { Open("cuda"); }

  static StackSpec Spec(int64_t hidden_size, int64_t directions = 1) {
    return {{std::get<0>(GetParam()), std::get<1>(GetParam()), 16, hidden_size}, 1, directions};
  }

  // Calls `check` under each plan that either pass has for the problem, or with `each_kind` under
  // the first of each kind.
  static void ForPlans(const Problem& problem, bool each_kind, const auto& check) {
    size_t turn = 0;
    size_t turns = 1;
    std::string chosen;
    const auto choose = [&](Pass /*pass*/, std::span<const cuda::Plan> plans) {
      std::set<std::pair<std::string_view, int>> kinds;
      std::vector<size_t> ranks;
      for (const cuda::Plan& plan : plans) {
        const bool fresh =
            kinds.emplace(plan.kernel(), KindOf(plan, problem.spec.precision)).second;
        if (fresh || !each_kind) ranks.push_back(plan.rank);
      }
      turns = std::max(turns, ranks.size());
      chosen += plans[ranks[turn % ranks.size()]].Describe() + "; ";
      return ranks[turn % ranks.size()];
    };
    const std::unique_ptr<Backend> gpu = ValueOf(cuda::Open({.choose_plan = choose}));
    const Stack stack = ValueOf(Stack::Create(*gpu, problem.spec, problem.weights));
    Runner runner(stack, problem);
    for (; turn < turns && !HasFailure(); ++turn) {
      chosen.clear();
      const std::string misses = check(runner);
      EXPECT_EQ(misses, "") << chosen.substr(0, 400);
    }
  }

  static Pass LastPass() {
    return std::get<1>(GetParam()) == DType::kI8 ? Pass::kForward : Pass::kBackward;
  }

  static Results Run(Runner& runner) {
    runner.Reset();
    runner.Run({.pass = LastPass()});
    return ValueOf(runner.Download());
  }

  static Results Expected(const Problem& problem) {
    return problem.Assemble(LastPass(), problem.Solve(LastPass()));
  }
};

TEST_P(CudaLayer, EveryPlanMeetsTheBounds) {
  for (const auto [size, batch, directions] : {std::array{24, 700, 1},
                                               {96, 5, 2},
                                               {128, 3, 1},
                                               {150, 100, 1},
                                               {384, 45, 1},
                                               {640, 20, 2},
                                               {1024, 50, 1}}) {
    const Problem problem = Batch(Spec(size, directions), batch, 7);
    const Results want = Expected(problem);
    ForPlans(problem, false,
             [&](Runner& runner) { return Misses(Run(runner), want, problem.spec.precision); });
  }
}

// Some kernels take the input product only where x has whole packets, or only for one step.
TEST_P(CudaLayer, EachKindOfPlanMeetsTheBoundsForAnyInputAndLength) {
  for (const auto [size, inputs, batch, steps, directions] : {std::array{5, 8, 1, 1, 1},
                                                              {67, 200, 37, 1, 2},
                                                              {256, 256, 17, 1, 1},
                                                              {500, 744, 3, 1, 1},
                                                              {50, 13, 4, 1, 1},
                                                              {60, 64, 4, 131, 2},
                                                              {90, 40, 2, 64, 1},
                                                              {125, 128, 3, 70, 1}}) {
    StackSpec spec = Spec(size, directions);
    spec.input_size = inputs;
    const Problem problem = Batch(spec, batch, steps);
    const Results want = Expected(problem);
    ForPlans(problem, true,
             [&](Runner& runner) { return Misses(Run(runner), want, problem.spec.precision); });
  }
}

// Past the registers, and past the chip.
TEST_P(CudaLayer, LargeLayersMeetTheBounds) {
  for (const int64_t size : {1400, 2048, 2200}) {
    const Problem problem = Batch(Spec(size), 9, 3);
    const Results want = Expected(problem);
    ForPlans(problem, true,
             [&](Runner& runner) { return Misses(Run(runner), want, problem.spec.precision); });
  }
}

TEST_P(CudaLayer, AThousandRepeatsGiveTheSameBits) {
  ForPlans(Batch(Spec(40), 40, 12), true, [&](Runner& runner) -> std::string {
    const Results first = Run(runner);
    for (int repeat = 0; repeat < 1000; ++repeat) {
      if (Run(runner) != first) return Format("repeat {} differs", repeat);
    }
    return "";
  });
}

// Several bands, whose blocks drift apart as sequences end.
TEST_P(CudaLayer, RepeatsOfALargeBatchGiveTheSameBits) {
  ForPlans(Batch(Spec(136), 900, 9), true, [&](Runner& runner) -> std::string {
    const Results first = Run(runner);
    for (int repeat = 0; repeat < 10; ++repeat) {
      if (Run(runner) != first) return Format("repeat {} differs", repeat);
    }
    return "";
  });
}

TEST_P(CudaLayer, APartOfAGpuMeetsTheBounds) {
  const Problem problem = Batch(Spec(256, 2), 70, 6);
  const Results want = Expected(problem);
  for (const int multiprocessors : {1, 7, 16, 42}) {
    if (multiprocessors == 1 && problem.spec.precision == DType::kI8) continue;  // It is refused.
    const std::unique_ptr<Backend> part =
        ValueOf(cuda::Open({.max_multiprocessors = multiprocessors}));
    const Stack stack = ValueOf(Stack::Create(*part, problem.spec, problem.weights));
    Runner runner(stack, problem);
    EXPECT_EQ(Misses(Run(runner), want, problem.spec.precision), "") << multiprocessors;
  }
}

// Each thread's grid wants most of the GPU, and so would wait for ever beside a part of the
// other's.
TEST_P(CudaLayer, GridsOnTwoStreamsBothFinish) {
  const Problem problem = Batch(Spec(640), 12, 20);
  const Results want = Expected(problem);
  const auto run = [&] {
    const std::unique_ptr<Backend> gpu = ValueOf(cuda::Open({}));
    const Stack stack = ValueOf(Stack::Create(*gpu, problem.spec, problem.weights));
    Runner runner(stack, problem);
    for (int repeat = 0; repeat < 300; ++repeat) runner.Run({.pass = Pass::kForward});
    EXPECT_EQ(Misses(Run(runner), want, problem.spec.precision), "");
  };
  const std::jthread other(run);
  run();
}

class CudaExtremes : public CudaLayer {
 protected:
  static void CheckForward(const Problem& problem) {
    const Results want = problem.Assemble(Pass::kForward, problem.Solve(Pass::kForward));
    ForPlans(problem, true, [&](Runner& runner) {
      runner.Reset();
      runner.Run({.pass = Pass::kForward});
      return Misses(ValueOf(runner.Download()), want, problem.spec.precision);
    });
  }
};

TEST_P(CudaExtremes, AnInfiniteStateSaturatesTheGates) {
  Problem problem = Batch(Spec(256), 128, 4);
  problem.sequences[1].h0[0][5] = INFINITY;
  CheckForward(problem);
}

TEST_P(CudaExtremes, AStateThatIsKeptForLongDoesNotWearAway) {
  constexpr int64_t kSize = 128;
  StackSpec spec = Spec(kSize);
  spec.cell = Cell::kRnnRelu;
  Problem problem = Batch(spec, 32, 1000);
  for (const auto [at, weight] : std::views::enumerate(problem.weights[0][kWeightHh]))
    weight = at % (kSize + 1) == 0 ? 1 : 0;
  CheckForward(problem);
}

class CudaInt8 : public CudaLayer {
 protected:
  Results RunOnce(const Problem& problem) const {
    const Stack stack = ValueOf(Stack::Create(backend(), problem.spec, problem.weights));
    Runner runner(stack, problem);
    return Run(runner);
  }

  void Check(const Problem& problem) const {
    EXPECT_EQ(Misses(RunOnce(problem), Expected(problem), DType::kI8), "");
  }
};

TEST_P(CudaInt8, StacksOfOddSizesMeetTheBound) {
  StackSpec spec = Spec(67, 2);
  spec.layers = 2;
  for (const int64_t inputs : {1, 47, 2101}) {
    spec.input_size = inputs;
    Check(Batch(spec, 5, 30));
  }
}

TEST_P(CudaInt8, InputsAndStatesBeyondOneMeetTheBound) {
  Problem problem = Batch(Spec(72), 3, 8);
  for (double& value : problem.sequences[0].h0 | std::views::join) value *= 4;
  for (double& value : problem.sequences[1].x | std::views::join) value *= 1e6;
  for (float& weight : problem.weights[0][kWeightIh]) weight *= 2e-6F;
  Check(problem);
}

TEST_P(CudaInt8, NeighboursChangeNoBit) {
  Problem problem = Batch(Spec(72), 1, 8);
  const std::vector<float> alone = RunOnce(problem).at("hn");
  for (double& value : problem.sequences[1].x | std::views::join) value *= 1000;
  problem.rows.resize(300, 1);
  std::vector<float> together = RunOnce(problem).at("hn");
  together.resize(alone.size());
  EXPECT_EQ(together, alone);
}

TEST_P(CudaInt8, AnInputThatIsNotFiniteSpoilsItsOwnSequenceForGood) {
  for (const double bad : {NAN, INFINITY}) {
    Problem problem = Batch(Spec(72), 2, 8);
    problem.sequences[1].x[2][5] = bad;
    const std::vector<float> hn = RunOnce(problem).at("hn");
    for (const auto [at, value] : std::views::enumerate(hn))
      ASSERT_EQ(std::isnan(value), at >= 72) << at;
  }
}

TEST_P(CudaInt8, OtherCellsAndOtherGpusAreLeftToTheCpu) {
  const auto refusal = [](Backend& gpu, const StackSpec& spec) {
    return Stack::Create(gpu, spec, RandomWeights(spec)).error_or(Error()).code;
  };
  EXPECT_EQ(refusal(*ValueOf(cuda::Open({.kernels = cuda::Kernels::kPortable})), Spec(8)),
            Code::kUnimplemented);
  EXPECT_EQ(refusal(backend(), {{Cell::kRnnTanh, DType::kI8, 8, 8}}), Code::kUnimplemented);
  EXPECT_EQ(refusal(backend(), {{Cell::kLstm, DType::kI8, 8, 8, 4}}), Code::kUnimplemented);
}

std::string CaseName(const ::testing::TestParamInfo<Case>& info) {
  const auto [cell, precision] = info.param;
  return Format("cuda_{}_{}", Name(cell), NameOfPrecision(precision));
}

auto Int8Cases() {
  return ::testing::Combine(::testing::Values(Cell::kLstm, Cell::kGru, Cell::kGruResetBefore),
                            ::testing::Values(DType::kI8));
}

INSTANTIATE_TEST_SUITE_P(
    , CudaLayer,
    ::testing::Combine(::testing::Values(Cell::kLstm, Cell::kGru, Cell::kGruResetBefore,
                                         Cell::kRnnTanh),
                       ::testing::Values(DType::kF32, DType::kF16, DType::kBF16)),
    CaseName);
INSTANTIATE_TEST_SUITE_P(Int8, CudaLayer, Int8Cases(), CaseName);
INSTANTIATE_TEST_SUITE_P(, CudaExtremes, ::testing::Values(Case{Cell::kLstm, DType::kF32}),
                         CaseName);
INSTANTIATE_TEST_SUITE_P(, CudaInt8, Int8Cases(), CaseName);

}  // namespace
}  // namespace rondo::testing

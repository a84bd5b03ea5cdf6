// What the conformance suite cannot see from outside: every plan, races, and a GPU that is not ours
// alone.
#include <gtest/gtest.h>

#include <set>
#include <thread>

#include "base/format.h"
#include "kernels/cuda/backend.h"
#include "kernels/testing/backends.h"
#include "kernels/testing/runner.h"

namespace rondo::testing {
namespace {

using Case = std::tuple<Cell, DType>;

// Ragged, and of many rows that are cheap to solve.
Problem Batch(const StackSpec& spec, int64_t batch, int64_t steps) {
  Problem problem = Problem::Random(spec, std::array{steps, steps - 1, steps / 2});
  problem.rows.resize(batch);
  for (int64_t row = 0; row < batch; ++row) problem.rows[row] = row % 3;
  return problem;
}

class CudaLayer : public BackendTest, public ::testing::WithParamInterface<Case> {
 protected:
  void SetUp() override { Open("cuda"); }

  static StackSpec Spec(int64_t hidden_size, int64_t directions = 1) {
    return {{std::get<0>(GetParam()), std::get<1>(GetParam()), 16, hidden_size}, 1, directions};
  }

  // Calls `check` under each plan that either pass has for the problem, or with `each_kind` under
  // the first of each kernel with one tile, with a few, and with enough to fetch ahead.
  static void ForPlans(const Problem& problem, bool each_kind, const auto& check) {
    size_t turn = 0;
    size_t turns = 1;
    std::string chosen;
    const auto choose = [&](Pass /*pass*/, std::span<const cuda::Plan> plans) {
      std::set<std::pair<std::string_view, int>> kinds;
      std::vector<size_t> ranks;
      for (const cuda::Plan& plan : plans) {
        const cuda::Geometry at = plan.geometry.value_or(cuda::Geometry());
        const bool fresh = kinds.emplace(plan.kernel(), (at.tiles > 1) + at.fetches_ahead).second;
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

  static Results Train(Runner& runner) {
    runner.Reset();
    runner.Run({.pass = Pass::kBackward});
    return ValueOf(runner.Download());
  }

  static Results Expected(const Problem& problem) {
    return problem.Assemble(Pass::kBackward, problem.Solve(Pass::kBackward));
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
             [&](Runner& runner) { return Misses(Train(runner), want, problem.spec.precision); });
  }
}

// Past the registers, and past the chip.
TEST_P(CudaLayer, LargeLayersMeetTheBounds) {
  for (const int64_t size : {1400, 2048, 2200}) {
    const Problem problem = Batch(Spec(size), 9, 3);
    const Results want = Expected(problem);
    ForPlans(problem, true,
             [&](Runner& runner) { return Misses(Train(runner), want, problem.spec.precision); });
  }
}

TEST_P(CudaLayer, AThousandRepeatsGiveTheSameBits) {
  ForPlans(Batch(Spec(40), 40, 12), true, [&](Runner& runner) -> std::string {
    const Results first = Train(runner);
    for (int repeat = 0; repeat < 1000; ++repeat) {
      if (Train(runner) != first) return Format("repeat {} differs", repeat);
    }
    return "";
  });
}

TEST_P(CudaLayer, APartOfAGpuMeetsTheBounds) {
  const Problem problem = Batch(Spec(256, 2), 70, 6);
  const Results want = Expected(problem);
  for (const int multiprocessors : {1, 7, 16, 42}) {
    const std::unique_ptr<Backend> part =
        ValueOf(cuda::Open({.max_multiprocessors = multiprocessors}));
    const Stack stack = ValueOf(Stack::Create(*part, problem.spec, problem.weights));
    Runner runner(stack, problem);
    EXPECT_EQ(Misses(Train(runner), want, problem.spec.precision), "") << multiprocessors;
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
    EXPECT_EQ(Misses(Train(runner), want, problem.spec.precision), "");
  };
  const std::jthread other(run);
  run();
}

INSTANTIATE_TEST_SUITE_P(
    , CudaLayer,
    ::testing::Combine(::testing::Values(Cell::kLstm, Cell::kGru, Cell::kGruResetBefore,
                                         Cell::kRnnTanh),
                       ::testing::Values(DType::kF32, DType::kF16, DType::kBF16)),
    [](const auto& info) {
      return Format("cuda_{}_{}", Name(std::get<0>(info.param)), Name(std::get<1>(info.param)));
    });

}  // namespace
}  // namespace rondo::testing

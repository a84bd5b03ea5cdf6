// What the CPU owes beyond conformance, on each instruction set.
#include "kernels/cpu/backend.h"

#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <ranges>

#include "base/format.h"
#include "kernels/testing/runner.h"
#include "kernels/testing/value_of.h"

namespace rondo::cpu {
namespace {

using testing::Problem;
using testing::Results;

class Cpu : public ::testing::TestWithParam<const InstructionSet*> {
 protected:
  static Backend Open(int threads) {
    return Backend({.threads = threads, .instruction_set = GetParam()});
  }

  static Results Run(const Problem& problem, Pass pass, int threads) {
    Backend backend = Open(threads);
    const Stack stack = testing::ValueOf(Stack::Create(backend, problem.spec, problem.weights));
    testing::Runner runner(stack, problem);
    runner.Run({.pass = pass});
    return testing::ValueOf(runner.Download());
  }

  static Problem Repeating(const StackSpec& spec, const std::vector<int64_t>& lengths,
                           int64_t batch) {
    Problem problem = Problem::Random(spec, lengths);
    while (std::ssize(problem.rows) < batch) {
      problem.rows.push_back(problem.rows[problem.rows.size() - lengths.size()]);
    }
    return problem;
  }
};

TEST_P(Cpu, ALargeLayerIsPackedWithPausesForOtherWork) {
  for (const DType precision : {DType::kF32, DType::kBF16}) {
    const std::vector<int64_t> lengths = {2};
    const Problem problem = Problem::Random({{Cell::kRnnTanh, precision, 9001, 300}}, lengths);
    Backend backend = Open(1);
    Stack stack(backend, problem.spec);
    EXPECT_GE(std::ranges::distance(stack.AddLayer(problem.weights[0])), 10);
    testing::Runner runner(stack, problem);
    runner.Run({.pass = Pass::kBackward});
    const Results want = problem.Assemble(Pass::kBackward, problem.Solve(Pass::kBackward));
    EXPECT_EQ(testing::Misses(testing::ValueOf(runner.Download()), want, precision), "");
  }
}

TEST_P(Cpu, AnyCountOfWorkersGivesABatchTheSameBits) {
  for (const StackSpec& spec : {StackSpec{{Cell::kLstm, DType::kF32, 33, 150}},
                                StackSpec{{Cell::kLstm, DType::kBF16, 33, 150, 70}},
                                StackSpec{{Cell::kGru, DType::kBF16, 33, 150}},
                                StackSpec{{Cell::kGruResetBefore, DType::kF32, 33, 150}},
                                StackSpec{{Cell::kRnnTanh, DType::kF32, 33, 530}}}) {
    // Workers share the units of a few rows, the rows of one step of many streams, and both. Those
    // of a small layer or a large batch each take some rows through all steps.
    for (const Problem& problem :
         {Repeating(spec, {20, 19}, 2), Repeating(spec, {1, 1, 1}, 700),
          Repeating(spec, {3, 1, 2}, 200), Repeating(spec, {4, 1, 3}, 25)}) {
      for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
        SCOPED_TRACE(Format("{}, batch {}", Name(spec.cell), problem.rows.size()));
        const Results alone = Run(problem, pass, 1);
        EXPECT_EQ(
            testing::Misses(alone, problem.Assemble(pass, problem.Solve(pass)), spec.precision),
            "");
        for (const int threads : {3, 4}) EXPECT_TRUE(Run(problem, pass, threads) == alone);
      }
    }
  }
}

TEST_P(Cpu, ASequenceThatOutlastsItsBatchMeetsTheBoundsAndRepeatsItsBits) {
  for (const StackSpec& spec :
       {StackSpec{{Cell::kLstm, DType::kF32, 9, 201}}, StackSpec{{Cell::kGru, DType::kF32, 9, 270}},
        StackSpec{{Cell::kGru, DType::kBF16, 9, 131}},
        StackSpec{{Cell::kRnnTanh, DType::kF32, 9, 330}}}) {
    // Its steps take more than one input product.
    const Problem problem = Problem::Random(spec, std::vector<int64_t>{3, 104});
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      const Results want = problem.Assemble(pass, problem.Solve(pass));
      for (const int threads : {1, 2, 3}) {
        SCOPED_TRACE(Format("{} on {} threads", Name(spec.cell), threads));
        const Results got = Run(problem, pass, threads);
        EXPECT_EQ(testing::Misses(got, want, spec.precision), "");
        EXPECT_TRUE(Run(problem, pass, threads) == got);
      }
    }
  }
}

TEST_P(Cpu, Int8MeetsItsBoundWithTheSameBitsOnAnyCountOfWorkers) {
  std::vector<StackSpec> specs = {{{Cell::kLstm, DType::kI8, 33, 150, 70}, 2},
                                  {{Cell::kLstm, DType::kI8, 2101, 5, 0, false}},
                                  {{Cell::kGru, DType::kI8, 1, 67}, 2, 2}};
  for (const Cell cell : kCells) specs.push_back({{cell, DType::kI8, 47, 131}});
  for (const StackSpec& spec : specs) {
    for (const Problem& problem :
         {Repeating(spec, {104, 0, 3}, 3), Repeating(spec, {3, 1, 2}, 200)}) {
      SCOPED_TRACE(Format("{}, batch {}", Name(spec.cell), problem.rows.size()));
      const Results got = Run(problem, Pass::kForward, 1);
      const Results want = problem.Assemble(Pass::kForward, problem.Solve(Pass::kForward));
      EXPECT_EQ(testing::Misses(got, want, spec.precision), "");
      EXPECT_TRUE(Run(problem, Pass::kForward, 3) == got);
    }
  }
}

TEST_P(Cpu, ADecayingStateReachesZeroWithoutDenormals) {
  // With no weights, every gate is a half, and so each step halves c.
  Problem problem = Repeating({{Cell::kLstm, DType::kF32, 8, 128}}, {160}, 8);
  for (std::vector<float>& weight : problem.weights[0]) std::ranges::fill(weight, 0);
  for (const int threads : {1, 2}) {
    const std::vector<float> y = Run(problem, Pass::kForward, threads).at("y");
    const auto count = [&](int kind) {
      return std::ranges::count(y, kind, [](float value) { return std::fpclassify(value); });
    };
    EXPECT_GT(count(FP_NORMAL), 100 * 8 * 128);
    EXPECT_GT(count(FP_ZERO), 30 * 8 * 128);
    EXPECT_EQ(count(FP_SUBNORMAL), 0);
  }
  const volatile float least = std::numeric_limits<float>::min();
  EXPECT_NE(std::bit_cast<uint32_t>(least / 2), 0) << "the caller's denormals are still flushed";
}

TEST_P(Cpu, ActivationsKeepTheirRelativeAccuracy) {
  std::vector<float> x;
  for (int step = -7000; step <= 440; ++step) {  // From 1e-30 to 80.
    for (const float sign : {1, -1}) x.push_back(sign * std::pow(1.01, step));
  }
  Backend backend = Open(1);
  for (const Activation activation : {Activation::kTanh, Activation::kSigmoid}) {
    const Buffer values = backend.Upload(x, {1, std::ssize(x)});
    backend.Activate(activation, values);
    for (const auto [in, out] : std::views::zip(x, backend.DownloadFloats(values))) {
      const double want =
          activation == Activation::kTanh ? std::tanh(double{in}) : 1 / (1 + std::exp(-double{in}));
      // Rounding x itself moves exp(x) by this much.
      const double bound = (4 + std::abs(in)) * std::numeric_limits<float>::epsilon();
      ASSERT_NEAR(out / want, 1, bound) << "at " << in;
    }
  }
}

TEST_P(Cpu, WorkersShareAProductInEveryTransposition) {
  constexpr int64_t kSize = 150;
  std::vector<float> values(kSize * kSize);
  for (auto [at, value] : std::views::enumerate(values)) value = at * at % 17;
  Backend backend = Open(4);
  const Buffer a = backend.Upload(values, {kSize, kSize});
  omp_set_num_threads(3);
  for (const auto& [left, right] :
       {std::pair(false, false), {false, true}, {true, false}, {true, true}}) {
    const Buffer got = backend.Upload(values, {kSize, kSize});
    backend.Multiply(a, a, got, {left, right, true});
    std::vector<float> want = values;
    for (auto [at, sum] : std::views::enumerate(want)) {
      const auto [row, column] = std::div(at, kSize);
      for (int64_t k = 0; k < kSize; ++k) {
        sum +=
            (left ? a.row(k)[row] : a.row(row)[k]) * (right ? a.row(column)[k] : a.row(k)[column]);
      }
    }
    EXPECT_TRUE(backend.DownloadFloats(got) == want) << left << right;
  }
  EXPECT_EQ(omp_get_max_threads(), 3) << "the caller's OpenMP setting has changed";
}

std::vector<const InstructionSet*> EveryInstructionSet() {
  std::vector<const InstructionSet*> sets;
  for (const InstructionSet& set : InstructionSets()) sets.push_back(&set);
  return sets;
}

INSTANTIATE_TEST_SUITE_P(, Cpu, ::testing::ValuesIn(EveryInstructionSet()),
                         [](const auto& info) { return info.param->name; });

}  // namespace
}  // namespace rondo::cpu

// What every back end owes every stack, in every precision.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>

#include "base/format.h"
#include "kernels/accuracy.h"
#include "kernels/testing/backends.h"
#include "kernels/testing/runner.h"
#include "kernels/turn.h"

namespace rondo::testing {
namespace {

using Lengths = std::vector<int64_t>;
using Solutions = std::map<Pass, std::vector<reference::Outputs>>;
using Case = std::tuple<std::string_view, Cell, DType>;

constexpr std::array kPasses = {Pass::kForward, Pass::kBackward};

// Lengths up to `longest`, in no order, with some zeros.
Lengths Ragged(int64_t batch, int64_t longest) {
  Lengths lengths(batch);
  for (int64_t row = 0; row < batch; ++row) lengths[row] = (longest + row * 7) % (longest + 1);
  return lengths;
}

class Conformance : public BackendTest, public ::testing::WithParamInterface<Case> {
 protected:
  void SetUp() override {
    if (name() == "cuda_tiled" && precision() == DType::kF32) GTEST_SKIP() << "f32 has no tiles";
    Open(name());
    if (IsSkipped() || HasFailure()) return;
    const Result<Stack> stack = Stack::Create(backend(), Spec(), RandomWeights(Spec()));
    if (name() == "cudnn" && (cell() == Cell::kGruResetBefore || cell() == Cell::kRnnSigmoid)) {
      ASSERT_EQ(stack.error().code, Code::kUnimplemented);
      GTEST_SKIP() << stack.error().message;
    }
  }

  static std::string_view name() { return std::get<0>(GetParam()); }
  static Cell cell() { return std::get<1>(GetParam()); }
  static DType precision() { return std::get<2>(GetParam()); }

  static StackSpec Spec(int64_t input_size = 48, int64_t hidden_size = 24, int64_t layers = 1,
                        int64_t directions = 1) {
    return {{cell(), precision(), input_size, hidden_size}, layers, directions};
  }

  Stack Load(const Problem& problem) const {
    return ValueOf(Stack::Create(backend(), problem.spec, problem.weights));
  }

  static Results Run(const Stack& stack, const Problem& problem,
                     const StackPass::Options& options) {
    Runner runner(stack, problem);
    runner.Run(options);
    return ValueOf(runner.Download());
  }

  // Checks both passes against the reference.
  static void Check(const Stack& stack, const Problem& problem, StackPass::Options options = {}) {
    Solutions solutions;
    Check(stack, problem, solutions, options);
  }

  // Problems that differ only in their rows may share their solutions.
  static void Check(const Stack& stack, const Problem& problem, Solutions& solutions,
                    StackPass::Options options = {}) {
    for (const Pass pass : kPasses) {
      options.pass = pass;
      Runner runner(stack, problem);
      runner.Run(options);
      const Results got = ValueOf(runner.Download());
      const std::vector<std::vector<float>> masks = runner.ReluOutputs();
      if (!solutions.contains(pass) || !masks.empty()) solutions[pass] = problem.Solve(pass, masks);
      const Results want = problem.Assemble(pass, solutions[pass]);
      EXPECT_EQ(Misses(got, want, precision()), "")
          << stack.kernel(pass, std::ssize(problem.rows), problem.MakePacking().steps())
          << ", hidden " << problem.spec.hidden_size << ", batch " << problem.rows.size();
    }
  }

  void Check(const StackSpec& spec, const Lengths& lengths, StackPass::Options options = {}) const {
    const Problem problem = Problem::Random(spec, lengths);
    Check(Load(problem), problem, options);
  }
};

TEST_P(Conformance, OneStepOfOneSequence) { Check(Spec(), {1}); }

TEST_P(Conformance, EqualLengths) { Check(Spec(), Lengths(9, 13)); }

TEST_P(Conformance, RaggedLengthsInAnyOrder) { Check(Spec(), Ragged(37, 18)); }

TEST_P(Conformance, BidirectionalRowsEqualTheirSoloRuns) {
  Check(Spec(48, 24, 1, 2), {3, 1, 4, 2});
}

TEST_P(Conformance, ThreeBidirectionalLayers) { Check(Spec(48, 24, 3, 2), Ragged(6, 9)); }

TEST_P(Conformance, WithoutBias) {
  StackSpec spec = Spec(48, 24, 2, 2);
  spec.bias = false;
  Check(spec, {5, 7});
}

TEST_P(Conformance, OddSizes) { Check(Spec(7, 19), {6, 2, 6}); }

TEST_P(Conformance, TheSizesOfRealModelsAtEveryBatch) {
  for (const int64_t hidden_size : {64, 96, 150, 384, 512}) {
    Problem problem = Problem::Random(Spec(40, hidden_size), Lengths{6, 6, 6, 5, 1, 0, 3});
    const Stack stack = Load(problem);
    Solutions solutions;
    for (const int64_t batch : {1, 3, 30, 70, 128, 300, 1100}) {
      if (name() == "reference" ? batch > 3 : name().starts_with("cpu") && batch > 70) continue;
      const int64_t distinct = batch % 20 == 10 ? 7 : 3;  // Ragged, or not.
      problem.rows.resize(batch);
      for (int64_t row = 0; row < batch; ++row) problem.rows[row] = row % distinct;
      Check(stack, problem, solutions);
    }
  }
}

TEST_P(Conformance, WindowsChangeNothing) {
  Check(Spec(48, 24, 2, 2), Ragged(5, 22), {.window_steps = 5});
}

TEST_P(Conformance, AStepOfALargeBatchIsCutWhereOthersWaitForTheirTurn) {
  const Turn turn(Turn::Clock::now());
  Check(Spec(8, 12, 2, 2), Ragged(150, 3), {.window_tokens = 70});
  Check(Spec(8, 12), Lengths(130, 2), {.window_tokens = 1, .tape_bytes = 0});
}

TEST_P(Conformance, WindowsWithoutATapeAreComputedAgain) {
  Check(Spec(48, 24, 2, 2), Ragged(5, 22), {.window_steps = 5, .tape_bytes = 0});
}

TEST_P(Conformance, MoreStepsThanAWindow) { Check(Spec(), {2 * Layer::kMaxSteps + 3, 1030}); }

TEST_P(Conformance, InputGradientsAlone) { Check(Spec(), {4, 6}, {.weight_gradients = false}); }

TEST_P(Conformance, AnEmptySequenceReturnsItsStateExactly) {
  for (const Lengths& lengths : {Lengths{3, 0}, Lengths{0, 0}}) {
    const Problem problem = Problem::Random(Spec(), lengths);
    const Stack stack = Load(problem);
    Check(stack, problem);
    const std::vector<float> hn = Run(stack, problem, {}).at("hn");
    EXPECT_THAT(std::span(hn).last(24), ::testing::ElementsAreArray(problem.sequences[1].h0[0]));
  }
}

TEST_P(Conformance, AHundredRowsEqualTwiceFifty) {
  Problem problem = Problem::Random(Spec(), Lengths(100, 8));
  const Stack stack = Load(problem);
  const std::vector<float> whole = Run(stack, problem, {}).at("hn");
  std::vector<float> halves;
  problem.rows.resize(50);
  for (const int first : {0, 50}) {
    std::ranges::iota(problem.rows, first);
    std::ranges::copy(Run(stack, problem, {}).at("hn"), std::back_inserter(halves));
  }
  EXPECT_LT(RelativeError(halves, whole), BoundsOf(precision()).outputs);
}

TEST_P(Conformance, ANanStaysInItsRow) {
  Problem problem = Problem::Random(Spec(), Lengths(5, 6));
  const Stack stack = Load(problem);
  for (const Pass pass : kPasses) {
    problem.sequences[2].x[1][0] = 0;
    const Results clean = Run(stack, problem, {.pass = pass, .weight_gradients = false});
    problem.sequences[2].x[1][0] = std::numeric_limits<double>::quiet_NaN();
    const Results dirty = Run(stack, problem, {.pass = pass, .weight_gradients = false});
    for (const auto& [tensor, values] : dirty) {
      const size_t width = tensor == "dx" ? 48 : 24;
      for (size_t i = 0; i < values.size(); ++i) {
        if (i / width % 5 == 2) continue;
        ASSERT_EQ(values[i], clean.at(tensor)[i]) << tensor << "[" << i << "]";
      }
    }
    // cuDNN's ReLU turns a NaN into zero.
    EXPECT_TRUE(cell() == Cell::kRnnRelu || std::isnan(dirty.at("hn")[size_t{2} * 24]));
  }
}

TEST_P(Conformance, SaturatedGatesStayFinite) {
  Problem problem = Problem::Random(Spec(), Lengths{4, 4});
  for (double& value : problem.sequences[0].x | std::views::join) value *= 2000;
  const Results got = Run(Load(problem), problem, {.pass = Pass::kBackward});
  for (const auto& [tensor, values] : got) {
    EXPECT_TRUE(std::ranges::all_of(values, [](float v) { return std::isfinite(v); })) << tensor;
  }
}

TEST_P(Conformance, TinyAndHugeValuesKeepTheirAccuracy) {
  if (precision() == DType::kF16) GTEST_SKIP() << "f16 has a narrow range";
  if (precision() == DType::kBF16 && cell() != Cell::kRnnRelu)
    GTEST_SKIP() << "its gates are approximate";
  StackSpec spec = Spec();
  spec.bias = false;
  for (const double scale : {1e-15, cell() == Cell::kRnnRelu ? 1e15 : 1e-8}) {
    Problem problem = Problem::Random(spec, Lengths{5, 3});
    for (reference::Inputs& in : problem.sequences) {
      for (reference::Steps* values : {&in.x, &in.h0, &in.c0, &in.dy, &in.dhn, &in.dcn}) {
        for (double& value : *values | std::views::join) value *= scale;
      }
    }
    Check(Load(problem), problem);
  }
}

TEST_P(Conformance, RepeatsGiveTheSameBits) {
  for (const Lengths& lengths : {Lengths(20, 9), Ragged(20, 9)}) {
    const Problem problem = Problem::Random(Spec(40, name() == "reference" ? 24 : 150), lengths);
    const Stack stack = Load(problem);
    for (const Pass pass : kPasses) {
      const Results first = Run(stack, problem, {.pass = pass});
      for (int repeat = 0; repeat < 5; ++repeat) {
        ASSERT_TRUE(Run(stack, problem, {.pass = pass}) == first) << "repeat " << repeat;
      }
    }
  }
}

TEST_P(Conformance, RepeatsInOtherMemoryGetTheirOwnResults) {
  Problem problem = Problem::Random(Spec(), Lengths{4, 4});
  const Stack stack = Load(problem);
  std::vector<Buffer> held;
  for (int repeat = 0; repeat < 6; ++repeat) {
    std::swap(problem.rows[0], problem.rows[1]);
    Check(stack, problem);
    if (repeat >= 2) held.push_back(backend().Zeros({8, 48}));  // Takes x's place.
  }
}

TEST_P(Conformance, ReplacedWeightsServeFromThenOn) {
  for (const bool bias : {true, false}) {
    StackSpec spec = Spec(7, 19, 1, 2);
    spec.bias = bias;
    Problem problem =
        Problem::Random(spec, Lengths{3, 3});  // Not ragged, so a GPU replays a graph.
    Stack stack = Load(problem);
    PerWeight<Buffer> held;  // In one place, as a trainer's are.
    PerWeight<Matrix> weights;
    for (const Weight weight : kWeights)
      weights[weight] = held[weight] = backend().Zeros(spec.at(0).extent(weight));
    for (uint32_t seed = 2; seed < 5; ++seed) {
      problem.weights = RandomWeights(spec, seed);
      for (int64_t index = 0; index < spec.count(); ++index) {
        for (const Weight weight : kWeights)
          backend().Upload(problem.weights[index][weight].data(), weights[weight]);
        stack.Replace(index, weights);
      }
      Check(stack, problem);
    }
  }
}

TEST_P(Conformance, GatesAreInPyTorchsOrder) {
  Problem problem = Problem::Random(Spec(1, 1), Lengths{1});
  for (std::vector<float>& weight : problem.weights[0]) std::ranges::fill(weight, 0);
  std::ranges::iota(problem.weights[0][kBiasIh], 1);
  problem.sequences[0].h0 = {{0.25}};
  std::ranges::fill(problem.sequences[0].c0[0], 0.5);
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const double lstm = sigmoid(4) * std::tanh(sigmoid(2) * 0.5 + sigmoid(1) * std::tanh(3));
  const double gru = (1 - sigmoid(2)) * std::tanh(3) + sigmoid(2) * 0.25;
  const std::array want = {lstm, gru, gru, std::tanh(1), 1.0, sigmoid(1)};
  const float got = Run(Load(problem), problem, {}).at("y")[0];
  EXPECT_NEAR(got / want[std::to_underlying(cell())], 1, BoundsOf(precision()).outputs);
}

class Projection : public Conformance {};

TEST_P(Projection, TwoBidirectionalLayers) {
  StackSpec spec = Spec(4, 5, 2, 2);
  spec.projection_size = 3;
  Check(spec, {4, 2, 5});
  Check(spec, {4, 2, 5}, {.window_steps = 2, .tape_bytes = 0});
}

TEST_P(Projection, TheSizeOfARealModel) {
  StackSpec spec = Spec(80, 320);
  spec.projection_size = 128;
  Check(spec, Ragged(9, 11));
}

std::string CaseName(const ::testing::TestParamInfo<Case>& info) {
  const auto [backend, cell, precision] = info.param;
  return Format("{}_{}_{}", backend, Name(cell), Name(precision));
}

auto Cases(const auto& cells) {
  std::vector<std::string_view> backends(kBackends.begin(), kBackends.end());
  std::ranges::copy(LesserCpuBackends(), std::back_inserter(backends));
  return ::testing::Combine(::testing::ValuesIn(backends), cells,
                            ::testing::Values(DType::kF32, DType::kF16, DType::kBF16));
}

INSTANTIATE_TEST_SUITE_P(, Conformance, Cases(::testing::ValuesIn(kCells)), CaseName);
INSTANTIATE_TEST_SUITE_P(, Projection, Cases(::testing::Values(Cell::kLstm)), CaseName);

}  // namespace
}  // namespace rondo::testing

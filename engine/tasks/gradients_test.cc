// Gradients against finite differences in the interpreter, and every back end against those.
#include <cmath>
#include <deque>
#include <future>
#include <random>
#include <ranges>

#include "engine/random_graph.h"
#include "engine/tasks/run.h"
#include "graph/gradients/backward.h"
#include "graph/gradients/lower.h"
#include "graph/interpreter.h"
#include "graph/passes.h"
#include "kernels/testing/backends.h"
#include "kernels/turn.h"

namespace rondo::engine {
namespace {

using graph::Builder;
using graph::Graph;
using graph::Op;
using graph::Scalars;
using graph::Value;
using testing::CountOfGraphs;
using testing::ValueOf;

Graph Expanded(const Graph& graph, bool keeps_recurrences) {
  return ValueOf(ExpandForGradients(graph, [&](auto&) { return keeps_recurrences; }));
}

// It also takes a gradient at each output of floats, and gives one at each such input.
Graph WithGradients(const Graph& graph) {
  Builder b;
  std::vector<Value> inputs, seeds;
  std::vector<bool> seeded;
  for (const graph::Port& port : graph.inputs) inputs.push_back(b.AddInput(port));
  for (const graph::Port& port : graph.outputs) {
    seeded.push_back(IsFloat(port.type));
    if (seeded.back()) seeds.push_back(b.AddInput(port));
  }
  graph::Backward backward(b, graph, inputs, std::vector(inputs.size(), true), seeded);
  for (const auto& [port, value] : std::views::zip(graph.outputs, backward.Outputs()))
    b.AddOutput(port.name, port.type, value);
  for (const auto& [port, gradient] : std::views::zip(graph.inputs, backward.Gradients(seeds))) {
    if (IsFloat(port.type))
      b.AddOutput(port.name, port.type, gradient.value_or(b.Broadcast(b.Float(0), port.shape)));
  }
  return std::move(b).Finish();
}

std::vector<Scalars> RandomInputs(const Graph& graph, uint32_t seed = 1) {
  std::mt19937 random(seed);
  std::vector<Scalars> inputs;
  for (const graph::Port& port : graph.inputs) {
    for (graph::Scalar& value : inputs.emplace_back(Elements(port.shape))) {
      value = IsFloat(port.type)
                  ? graph::Scalar{.real = std::uniform_real_distribution<float>(-1, 1)(random)}
                  : graph::Scalar{.integer = static_cast<int64_t>(random() % testing::kRandomIds)};
    }
  }
  return inputs;
}

double Dot(const Scalars& a, const Scalars& b) {
  double sum = 0;
  for (const auto [one, other] : std::views::zip(a, b)) sum += one.real * other.real;
  return sum;
}

void ExpectClose(const Scalars& got, const Scalars& want, DType type, double bound) {
  ASSERT_EQ(got.size(), want.size());
  double error = 0;
  for (const auto [own, right] : std::views::zip(got, want)) {
    error += IsFloat(type)                  ? std::pow(own.real - right.real, 2)
             : own.integer != right.integer ? INFINITY
                                            : 0;
  }
  EXPECT_LE(std::sqrt(error), bound * (1 + (IsFloat(type) ? std::sqrt(Dot(want, want)) : 0)));
}

// Along a random direction for each input in turn.
void ExpectFiniteDifferences(const Graph& graph) {
  constexpr double kStep = 1e-7;
  const Graph both = WithGradients(Expanded(graph, false));
  const std::vector<Scalars> inputs = RandomInputs(both), directions = RandomInputs(graph, 2);
  const std::vector<Scalars> outputs = ValueOf(Interpret(both, inputs));
  auto gradient = outputs.begin() + std::ssize(graph.outputs);
  for (size_t port = 0; port < graph.inputs.size(); ++port) {
    if (!IsFloat(graph.inputs[port].type)) continue;
    const auto loss = [&](double step) {
      std::vector<Scalars> moved = inputs;
      for (auto [value, direction] : std::views::zip(moved[port], directions[port]))
        value.real += step * direction.real;
      double sum = 0;
      auto seed = inputs.begin() + std::ssize(graph.inputs);
      for (const auto& [own, values] :
           std::views::zip(graph.outputs, ValueOf(Interpret(graph, moved))))
        sum += IsFloat(own.type) ? Dot(values, *seed++) : 0;
      return sum;
    };
    const double slope = (loss(kStep) - loss(-kStep)) / (2 * kStep);
    EXPECT_NEAR(Dot(*gradient++, directions[port]), slope, 1e-5 * (1 + std::abs(slope)))
        << "input " << port;
  }
}

Graph GraphOf(const Shape& shape,
              const std::function<Value(Builder&, const Value&, const Value&)>& compute) {
  Builder b;
  const Value x = b.AddInput({"x", DType::kF32, shape}),
              other = b.AddInput({"other", DType::kF32, shape});
  b.AddOutput("y", DType::kF32, compute(b, x, other));
  return std::move(b).Finish();
}

TEST(Gradients, OfEachOperationAreFiniteDifferences) {
  for (int number = 0; number <= std::to_underlying(Op::kElu); ++number) {
    const auto op = static_cast<Op>(number);
    if (op >= Op::kRoundF16 && op <= Op::kToFloat) continue;
    SCOPED_TRACE(Name(op));
    ExpectFiniteDifferences(GraphOf({40}, [&](Builder& b, Value x, const Value& other) {
      if (op == Op::kSqrt || op == Op::kLog || op == Op::kAcosh || op == Op::kPow)
        x = b.Apply(Op::kAdd, x, b.Float(2.5));
      return Arity(op) == 1 ? b.Apply(op, x) : b.Apply(op, x, other);
    }));
  }
}

TEST(Gradients, OfAProductOfTermsAreRightWhereSomeAreZero) {
  ExpectFiniteDifferences(GraphOf({30, 3}, [](Builder& b, const Value& x, const Value& other) {
    return b.Reduce(graph::Reduction::kProduct, b.Apply(Op::kMul, x, b.Apply(Op::kRelu, other)),
                    Builder::Order{1});
  }));
}

TEST(Gradients, OfOverlappingWindowsAreFiniteDifferences) {
  for (const auto [count, stride, taps, dilation] :
       {std::array{30, 1, 5, 4}, {12, 10, 51, 1}, {20, 4, 64, 2}, {11, 3, 13, 2}, {40, 1, 40, 1}}) {
    ExpectFiniteDifferences(GraphOf({7, 220}, [&](Builder& b, const Value& x, const Value&) {
      return b.Apply(Op::kSin,
                     b.Windows(b.Windows(x, 1, count, stride, taps, dilation), 0, 3, 2, 3, 1));
    }));
  }
}

TEST(Gradients, OfShiftedViewsThatTogetherReachIntoTheNextRowAreFiniteDifferences) {
  ExpectFiniteDifferences(GraphOf({36}, [&](Builder& b, const Value& x, const Value&) {
    // Three places, 4 apart, in each of three rows of 10.
    const auto places = [&](int64_t first) {
      return b.Windows(b.Slice(x, 0, first, 30), 0, 3, 10, 3, 4);
    };
    return b.Apply(Op::kMul, places(0), places(3));
  }));
}

TEST(Gradients, DoNotFlowThroughWhatIsDetached) {
  const Graph graph =
      WithGradients(GraphOf({3}, [](Builder& b, const Value& x, const Value& other) {
        return b.Apply(Op::kMul, b.Apply(Op::kDetach, x), other);
      }));
  const std::vector<Scalars> outputs = ValueOf(Interpret(graph, RandomInputs(graph)));
  EXPECT_EQ(Dot(outputs[1], outputs[1]), 0);
  EXPECT_GT(Dot(outputs[2], outputs[2]), 0);
}

TEST(Gradients, OfRandomGraphsAreFiniteDifferences) {
  for (uint32_t seed = 0; seed < CountOfGraphs(48) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    ExpectFiniteDifferences(testing::RandomGraph(seed, /*trained=*/true));
  }
}

TEST(Batched, GivesEachRowTheValuesOfItsOwnCall) {
  constexpr int64_t kRows = 3;
  for (uint32_t seed = 0; seed < CountOfGraphs(32) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Graph graph = Expanded(testing::RandomGraph(seed, /*trained=*/true), false);
    std::vector<bool> shared(graph.inputs.size());
    shared[2] = true;
    const Graph batched = Batched(graph, kRows, shared);
    const std::vector<Scalars> inputs = RandomInputs(batched),
                               outputs = ValueOf(Interpret(batched, inputs));
    const auto last = [](const Scalars& all) {
      return Scalars(all.end() - std::ssize(all) / kRows, all.end());
    };
    std::vector<Scalars> own =
        inputs | std::views::transform(last) | std::ranges::to<std::vector>();
    own[2] = inputs[2];
    for (const auto& [port, all, want] :
         std::views::zip(graph.outputs, outputs, ValueOf(Interpret(graph, own))))
      ExpectClose(last(all), want, port.type, 0);
  }
}

// In one block, in several, and with some passes left over.
TEST(LiftLoops, KeepsEveryValueAndLeavesOnlyMapsInTheInnermostLoops) {
  const auto only_maps = [](this auto self, const Graph& graph, bool in_loop) -> bool {
    const bool innermost = in_loop && std::ranges::none_of(graph.nodes, &graph::Node::has_results);
    return std::ranges::all_of(graph.nodes, [&](const graph::Node& node) {
      const auto* loop = node.as<graph::Loop>();
      return loop ? self(*loop->body, true)
                  : !innermost || node.operands.empty() || node.as<graph::Map>();
    });
  };
  for (uint32_t seed = 0; seed < CountOfGraphs(18) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Graph graph = testing::RandomScansInLoop(seed, std::array{9, 96, 65}[seed % 3]);
    const Graph lifted = LiftLoops(graph, seed % 3 == 0 ? 1 << 20 : 1 << 11);
    EXPECT_TRUE(seed % 3 > 0 || only_maps(lifted, false)) << Print(lifted);
    const std::vector<Scalars> inputs = RandomInputs(graph);
    for (const auto& [got, want] :
         std::views::zip(ValueOf(Interpret(lifted, inputs)), ValueOf(Interpret(graph, inputs))))
      ExpectClose(got, want, DType::kF32, 1e-12);
  }
}

TEST(LiftLoops, KeepsWhatAScanSpreadsForTheNext) {
  const Graph graph = GraphOf({8, 8}, [](Builder& b, const Value& x, const Value& first) {
    const auto step = [&](std::span<const Value> states, std::span<const Value> rows) {
      const Value spread =
          b.Apply(Op::kAdd, b.Slice(states[0], 1, 0, 1), b.Apply(Op::kTanh, rows[0]));
      return std::vector{spread, b.Apply(Op::kAdd, states[1], spread)};
    };
    return b.Repeat(8, std::array{first, first}, {&x, 1}, step)[1];
  });
  const std::vector<Scalars> inputs = RandomInputs(graph);
  ExpectClose(ValueOf(Interpret(LiftLoops(graph, 1 << 20), inputs))[0],
              ValueOf(Interpret(graph, inputs))[0], DType::kF32, 1e-12);
}

class TasksTest : public testing::BackendTest, public ::testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { Open(GetParam()); }

  std::shared_ptr<const CompiledTasks> Compile(const Graph& graph, bool sizes_vary = false) const {
    return ValueOf(CompileTasks(WithGradients(Expanded(graph, true)), graph.outputs.size(),
                                backend(), {.sizes_vary = sizes_vary}));
  }

  // Two runs with other inputs take turns at every pause.
  void ExpectRight(const Graph& graph, std::shared_ptr<const CompiledTasks> compiled) {
    const Graph oracle = WithGradients(Expanded(graph, false));
    const auto loaded = std::make_shared<LoadedTasks>(backend(), std::move(compiled));
    RunToEnd(loaded->Load(layers_));
    std::array<std::vector<Scalars>, 2> got;
    const Turn over(Turn::Clock::now());
    std::array runs = {Run(oracle, loaded, 0, got[0]), Run(oracle, loaded, 1, got[1])};
    std::array at = {runs[0].begin(), runs[1].begin()};
    while (at[0] != std::default_sentinel || at[1] != std::default_sentinel) {
      for (auto& own : at) {
        if (own != std::default_sentinel) ++own;
      }
    }
    ASSERT_EQ(backend().Finish().error_or(Error()).message, "");
    for (const uint32_t seed : {0, 1}) {
      const std::vector<Scalars> want = ValueOf(Interpret(oracle, RandomInputs(oracle, seed)));
      for (size_t port = 0; port < want.size(); ++port) {
        SCOPED_TRACE(Format("output {} of {}", port, graph.outputs.size()));
        ExpectClose(got[seed][port], want[port], oracle.outputs[port].type, 1e-4);
      }
    }
  }

 private:
  Resumable Run(const Graph& ports, std::shared_ptr<const LoadedTasks> loaded, uint32_t seed,
                std::vector<Scalars>& outputs) {
    TaskRun run(loaded);
    const std::vector<Scalars> inputs = RandomInputs(ports, seed);
    for (size_t port = 0; port < inputs.size(); ++port) {
      const graph::Port& own = ports.inputs[port];
      const Tensor tensor = graph::ToTensor(inputs[port], own.type, own.shape);
      RunToEnd(Upload(backend(), tensor.view(), graph::TypeOf(own.type), run.input(port)));
    }
    co_yield std::ranges::elements_of(run.RunFirstPart());
    co_yield std::ranges::elements_of(run.RunSecondPart());
    for (const graph::Port& port : ports.outputs) {
      Tensor tensor = Tensor::Zeros(port.type, port.shape);
      RunToEnd(Download(backend(), run.output(outputs.size()), graph::TypeOf(port.type), tensor));
      outputs.push_back(graph::ToScalars(tensor.view()));
    }
  }

  LayerCache layers_;
};

TEST_P(TasksTest, RandomGraphsGiveTheInterpretersGradients) {
  constexpr uint32_t kAtOnce = 8;  // A GPU's kernels take seconds to compile.
  for (uint32_t first = 0; first < CountOfGraphs(32) && !HasFailure(); first += kAtOnce) {
    std::deque<std::pair<Graph, std::future<std::shared_ptr<const CompiledTasks>>>> cases;
    for (uint32_t seed = first; seed < first + kAtOnce; ++seed) {
      auto& [graph, compiled] = cases.emplace_back();
      graph = testing::RandomGraph(seed, /*trained=*/true);
      compiled = std::async([this, &graph, seed] { return Compile(graph, seed % 4 == 3); });
    }
    for (uint32_t seed = first; auto& [graph, compiled] : cases) {
      SCOPED_TRACE(seed++);
      ExpectRight(graph, compiled.get());
    }
  }
}

TEST_P(TasksTest, LiftedLoopsGiveTheGradientsOfTheirPassesInTurn) {
  for (uint32_t seed = 0; seed < CountOfGraphs(6) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Graph graph = testing::RandomScansInLoop(seed, seed % 2 == 0 ? 11 : 67);
    ExpectRight(graph, Compile(LiftLoops(graph, seed % 2 == 0 ? 1 << 20 : 1 << 11)));
  }
}

TEST_P(TasksTest, LargeProductsAndLongSumsAreRight) {
  const Graph graph = GraphOf({2, 20, 640}, [](Builder& b, const Value& x, const Value& other) {
    const Value bias = b.Slice(b.Reshape(other, {40, 640}), 1, 0, 1),
                centered = b.Apply(Op::kSub, x, b.Reshape(bias, {2, 20, 1}));
    const Value by_rows = b.Apply(Op::kMul, b.Reshape(centered, {1280, 20}),
                                  b.Slice(b.Reshape(bias, {40}), 0, 0, 20));
    return b.Contract(b.Reshape(b.Apply(Op::kErf, by_rows), {2, 20, 1, 640}),
                      b.Reshape(other, {2, 1, 20, 640}), Builder::Order{3});
  });
  ExpectRight(graph, Compile(graph));
}

TEST_P(TasksTest, RandomNumbersAreTheInterpreters) {
  const Graph graph = GraphOf({1000}, [](Builder& b, const Value& x, const Value& other) {
    return b.Apply(Op::kMul, x, b.Apply(Op::kRandom, x, other));
  });
  ExpectRight(graph, Compile(graph));
}

INSTANTIATE_TEST_SUITE_P(Backends, TasksTest, ::testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace rondo::engine

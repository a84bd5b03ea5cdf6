// What the builder and the passes make of graphs. engine/executable_test.cc checks their values.
#include "graph/passes.h"

#include "graph/builder.h"
#include "graph/schedule.h"
#include "kernels/testing/value_of.h"

namespace rondo::graph {
namespace {

using testing::ValueOf;

template <typename Kind>
int64_t Count(const Graph& graph) {
  return std::ranges::count_if(graph.nodes, [](const Node& node) { return node.as<Kind>(); });
}

class PassesTest : public ::testing::Test {
 protected:
  Value Floats(const Shape& shape) { return builder_.AddInput({"x", DType::kF32, shape}); }
  Value Weights(const Shape& shape) {
    return builder_.Floats(shape, std::vector<float>(Elements(shape), 2));
  }
  Value Dense(const Value& x, int64_t outputs) {
    return builder_.Contract(x, Weights({outputs, x.size()}), std::array<int64_t, 1>{1});
  }

  std::vector<Value> Lstm(const Value& x, std::span<const Value> state) {
    const LayerSpec spec{Cell::kLstm, DType::kF32, x.size(2), state[0].size(2)};
    StackWeights weights(1);
    for (const Weight weight : kWeights) weights[0][weight].resize(spec.extent(weight).size());
    return builder_.Recur({spec, std::make_shared<StackWeights>(weights)}, x, state);
  }

  Graph Finish(const std::vector<Value>& outputs, std::vector<State> states = {}) {
    for (const Value& output : outputs) builder_.AddOutput("y", DType::kF32, output);
    Graph graph = std::move(builder_).Finish();
    graph.states = std::move(states);
    return graph;
  }

  static std::string Kinds(const Schedule& schedule) {
    std::string kinds;
    for (const Schedule::Stage& stage : schedule.stages) kinds += "glds"[stage.work.index()];
    return kinds;
  }

  Builder builder_;
};

TEST_F(PassesTest, ChangesOfLayoutAddNoNode) {
  const Value turned = builder_.Transpose(Floats({4, 6, 2}), std::array<int64_t, 3>{1, 0, 2});
  const Value part = builder_.Slice(builder_.Reshape(turned, {3, 2, 8}), 0, 2, 2, -2);
  EXPECT_EQ(Print(Finish({part})),
            "%0 = 48 f32: input \"x\"\noutput \"y\" = %0+8[2:-8, 2:2, 4:12 x 2:1]\n");
}

TEST_F(PassesTest, WhatDependsOnConstantsAloneIsAConstant) {
  const Value sum = builder_.Reduce(Reduction::kSum, builder_.Apply(Op::kNeg, Weights({3})),
                                    std::array<int64_t, 1>{0});
  EXPECT_EQ(builder_.ReadFloats(sum), std::vector<float>{-6});
}

TEST_F(PassesTest, FoldingIsBounded) {
  const Result<Value> outer =
      Catching([&] { return builder_.Apply(Op::kMul, Weights({20000, 1}), Weights({20000})); });
  EXPECT_EQ(outer.error_or(Error()).code, Code::kResourceExhausted);
}

TEST_F(PassesTest, WhatALoopDoesNotChangeLiesOutsideIt) {
  const Value x = Floats({4});
  const Graph graph = Finish(builder_.Repeat(3, {&x, 1}, {}, [&](auto carried, auto) {
    return std::vector{builder_.Apply(Op::kAdd, carried[0], builder_.Apply(Op::kExp, x))};
  }));
  EXPECT_EQ(Count<Map>(graph), 1);
  EXPECT_EQ(Count<Map>(*graph.nodes[2].as<Loop>()->body), 1);
}

TEST_F(PassesTest, ASliceOfAJoinReadsItsSource) {
  const Value joined = builder_.Concat(std::array{Floats({3, 4}), Floats({3, 2})}, 1);
  const Graph graph =
      SimplifyLayouts(Finish({builder_.Apply(Op::kExp, builder_.Slice(joined, 1, 4, 2))}));
  EXPECT_EQ(Count<Join>(graph), 0);
  EXPECT_EQ(Count<Input>(graph), 1);
}

TEST_F(PassesTest, OnlyWhatIsReadOfAJoinIsCopied) {
  const Value joined = builder_.Concat(std::array{Floats({10, 8}), Floats({1, 8})}, 0);
  const Graph graph = SimplifyLayouts(
      Finish({Dense(builder_.Reshape(builder_.Slice(joined, 0, 0, 3, 5), {24}), 4)}));
  EXPECT_EQ(std::ranges::find_if(graph.nodes, &Node::as<Join>)->size, 24);
}

TEST_F(PassesTest, AProductTakesInItsBiasScaleTwinAndActivation) {
  const Value first = builder_.Apply(Op::kAdd, Dense(Floats({5}), 4), Weights({4, 1}));
  const Value both = builder_.Apply(Op::kAdd, first, Dense(Floats({3}), 4));
  const Graph graph = FuseProducts(
      Finish({builder_.Apply(Op::kRelu, builder_.Apply(Op::kMul, both, builder_.Float(3)))}));
  ASSERT_EQ(graph.nodes.size(), 3);
  const Product& product = *graph.nodes.back().as<Product>();
  EXPECT_EQ(*product.weights, std::vector<float>(32, 6));
  EXPECT_EQ(product.bias, std::vector<float>(4, 6));
  EXPECT_EQ(product.activation, Op::kRelu);
}

TEST_F(PassesTest, ALongRecurrenceGetsAStageOfItsOwn) {
  const Value x = builder_.Apply(Op::kExp, Floats({50, 1, 3}));
  const Value y = Lstm(x, std::array{Weights({1, 1, 64}), Weights({1, 1, 64})})[0];
  EXPECT_EQ(Kinds(ValueOf(ScheduleStep(Finish({builder_.Apply(Op::kExp, y)})))), "glg");
}

TEST_F(PassesTest, AnOverlapAndAPackedCellAreLifted) {
  const Value x = Floats({1, 1, 6}), overlap = Floats({1, 1, 2}), state = Floats({2, 1, 4});
  const Value window = builder_.Concat(std::array{overlap, x}, 2);
  const std::vector<Value> results =
      Lstm(window, std::array{builder_.Slice(state, 0, 0, 1), builder_.Slice(state, 0, 1, 1)});
  const Graph graph = Finish({builder_.Apply(Op::kExp, results[1]), builder_.Slice(window, 2, 6, 2),
                              builder_.Concat(std::span(results).subspan(1), 0)},
                             {{1, 1}, {2, 2}});
  EXPECT_EQ(Kinds(ValueOf(ScheduleSteps(graph)).value_or(Schedule())), "gdglg");
}

TEST_F(PassesTest, ALinearRecurrenceBecomesAScanBetweenItsProducts) {
  const Value x = Floats({6}), h = Floats({4, 1});
  const Value next =
      builder_.Apply(Op::kAdd, builder_.Apply(Op::kMul, Dense(x, 4), h), Dense(x, 4));
  const Graph graph = Finish({Dense(builder_.Reshape(next, {4}), 2), next}, {{1, 1}});
  EXPECT_EQ(Kinds(ValueOf(ScheduleSteps(graph)).value_or(Schedule())), "gsgd");
}

TEST_F(PassesTest, AStateThatRemembersThreeStepsIsThreeDelays) {
  const Value window = builder_.Concat(std::array{Floats({3, 2}), Floats({1, 2})}, 0);
  const Graph graph =
      Finish({Dense(builder_.Reshape(window, {8}), 2), builder_.Slice(window, 0, 1, 3)}, {{0, 1}});
  EXPECT_EQ(Kinds(ValueOf(ScheduleSteps(graph)).value_or(Schedule())), "dddg");
}

TEST_F(PassesTest, ACycleThroughAProductIsNotLifted) {
  const Value next = builder_.Apply(Op::kTanh, Dense(Floats({4}), 4));
  EXPECT_FALSE(ValueOf(ScheduleSteps(Finish({next, next}, {{0, 1}}))));
}

TEST_F(PassesTest, ACellWhoseStatesAreCrossedIsNotLifted) {
  const Value x = Floats({1, 1, 6});
  const std::vector<Value> results = Lstm(x, std::array{Floats({1, 1, 4}), Floats({1, 1, 4})});
  EXPECT_FALSE(ValueOf(ScheduleSteps(Finish(results, {{1, 2}, {2, 1}}))));
}

}  // namespace
}  // namespace rondo::graph

// Every back end against the interpreter.
#include "engine/executable.h"

#include <cmath>
#include <deque>
#include <future>
#include <random>

#include "engine/random_graph.h"
#include "graph/builder.h"
#include "graph/interpreter.h"
#include "graph/schedule.h"
#include "kernels/testing/backends.h"
#include "kernels/turn.h"

namespace rondo::engine {
namespace {

using graph::Graph;
using graph::Op;
using graph::Scalars;
using graph::Value;
using testing::ValueOf;

// One sequence's inputs and outputs, by port, with the steps one after another.
struct Caller {
  int64_t steps = 0;
  std::vector<Tensor> inputs, outputs;
  std::string state;
  std::vector<Steps<const char>> sources;
  std::vector<Steps<char>> targets;
};

bool IsState(const Graph& graph, size_t port, int32_t graph::State::* side) {
  return std::ranges::contains(graph.states, static_cast<int32_t>(port), side);
}

// Relative to the values, or to 1 where they are smaller.
void ExpectClose(const Scalars& got, const Scalars& want, DType type, double bound) {
  ASSERT_EQ(got.size(), want.size());
  double error = 0, norm = 0;
  for (size_t at = 0; at < want.size(); ++at) {
    if (!IsFloat(type)) {
      ASSERT_EQ(got[at].integer, want[at].integer) << at;
      continue;
    }
    error += std::pow(got[at].real - want[at].real, 2);
    norm += std::pow(want[at].real, 2);
  }
  EXPECT_LE(std::sqrt(error),
            bound * std::sqrt(std::max(norm, static_cast<double>(want.size()) / 4)));
}

// A graph on a back end, with its states.
class Served {
 public:
  Served(Backend& backend, const Graph& graph, std::shared_ptr<const Compiled> compiled)
      : backend_(backend),
        graph_(graph),
        table_(backend, StatesOf(graph)),
        executable_(MakeExecutable(backend, std::move(compiled))) {
    RunToEnd(executable_->Load());
    EXPECT_EQ(backend.Finish().error_or(Error()).message, "");
  }
  Served(Backend& backend, const Graph& graph, const CompileOptions& options = {})
      : Served(backend, graph, ValueOf(Compile(graph, backend, options))) {}

  Executable& executable() { return *executable_; }

  // With random inputs.
  Caller& AddCaller(int64_t steps) {
    Caller& caller = callers_.emplace_back(steps);
    for (size_t port = 0; port < graph_.inputs.size(); ++port) {
      if (IsState(graph_, port, &graph::State::input)) continue;
      const graph::Port& own = graph_.inputs[port];
      Scalars values(steps * Elements(own.shape));
      for (graph::Scalar& value : values) {
        value =
            IsFloat(own.type)
                ? graph::Scalar{.real = static_cast<double>(random_() % 4001) / 2000 - 1}
                : graph::Scalar{.integer = static_cast<int64_t>(random_() % testing::kRandomIds)};
      }
      caller.inputs.push_back(graph::ToTensor(values, own.type, {steps, Elements(own.shape)}));
    }
    for (size_t port = 0; port < graph_.outputs.size(); ++port) {
      if (IsState(graph_, port, &graph::State::output)) continue;
      caller.outputs.push_back(
          Tensor::Zeros(graph_.outputs[port].type, {steps, Elements(graph_.outputs[port].shape)}));
    }
    caller.state.resize(table_.bytes());
    return caller;
  }

  // Those steps of the caller, which has that slot.
  static Row RowOf(Caller& caller, int32_t slot, int64_t first, int64_t steps) {
    caller.sources.clear();
    caller.targets.clear();
    for (const Tensor& input : caller.inputs) {
      const int64_t stride = input.shape[1] * SizeOf(input.type);
      caller.sources.push_back({input.bytes.data() + first * stride, input.type, stride});
    }
    for (Tensor& output : caller.outputs) {
      const int64_t stride = output.shape[1] * SizeOf(output.type);
      caller.targets.push_back({output.bytes.data() + first * stride, output.type, stride});
    }
    return {steps,
            caller.sources,
            caller.targets,
            {first == 0 ? StateTable::kNoSlot : slot, {}, slot, caller.state.data()}};
  }

  Status Run(std::span<Row> rows) {
    RunToEnd(executable_->Run(rows, table_));
    return backend_.Finish();
  }

  // Runs each row as a batch of its own, and changes to the next at each chance. Returns how often.
  int RunInTurns(std::span<Row> rows) {
    const Turn over(Turn::Clock::now());
    std::deque<Resumable> runs;
    std::deque<std::ranges::iterator_t<Resumable>> paused;
    for (Row& row : rows)
      paused.push_back(runs.emplace_back(executable_->Run({&row, 1}, table_)).begin());
    int pauses = 0;
    for (; !paused.empty(); paused.pop_front()) {
      if (paused.front() == std::default_sentinel) continue;
      ++pauses;
      paused.push_back(std::move(++paused.front()));
    }
    EXPECT_TRUE(backend_.Finish());
    return pauses;
  }

  void ExpectRight(const Caller& caller, double bound = 1e-5) const {
    std::vector<Scalars> inputs, wanted(graph_.outputs.size());
    for (const graph::Port& port : graph_.inputs) inputs.emplace_back(Elements(port.shape));
    for (int64_t step = 0; step < caller.steps; ++step) {
      for (size_t port = 0, given = 0; port < inputs.size(); ++port) {
        if (IsState(graph_, port, &graph::State::input)) continue;
        const Scalars all = graph::ToScalars(caller.inputs[given++].view());
        std::copy_n(all.begin() + step * std::ssize(inputs[port]), inputs[port].size(),
                    inputs[port].begin());
      }
      const std::vector<Scalars> outputs = ValueOf(Interpret(graph_, inputs));
      for (const graph::State& state : graph_.states) inputs[state.input] = outputs[state.output];
      for (size_t port = 0; port < outputs.size(); ++port) {
        wanted[port].insert(wanted[port].end(), outputs[port].begin(), outputs[port].end());
      }
    }
    for (size_t port = 0, got = 0; port < wanted.size(); ++port) {
      if (IsState(graph_, port, &graph::State::output)) continue;
      SCOPED_TRACE(port);
      ExpectClose(graph::ToScalars(caller.outputs[got++].view()), wanted[port],
                  graph_.outputs[port].type, bound);
    }
    std::string_view state = caller.state;
    for (const graph::State& own : graph_.states) {
      const graph::Port& port = graph_.inputs[own.input];
      ExpectClose(graph::ToScalars({port.type, port.shape, state}), inputs[own.input], port.type,
                  bound);
      state.remove_prefix(Elements(port.shape) * SizeOf(port.type));
    }
  }

  // Runs callers of those lengths in two chunks each, and checks the first, a middle one and the
  // last.
  void ExpectAllRight(std::span<const int64_t> lengths, double bound = 1e-5) {
    callers_.clear();
    for (const int64_t steps : lengths) AddCaller(steps);
    for (const int half : {0, 1}) {
      std::vector<Row> rows;
      for (Caller& caller : callers_) {
        const int64_t cut = (caller.steps + 1) / 2;
        rows.push_back(RowOf(caller, static_cast<int32_t>(rows.size()), half * cut,
                             half == 0 ? cut : caller.steps - cut));
      }
      ASSERT_EQ(Run(rows).error_or(Error()).message, "");
      for (const Row& row : rows) ASSERT_EQ(row.status.error_or(Error()).message, "");
    }
    for (const size_t index : std::set{0UZ, lengths.size() / 2, lengths.size() - 1}) {
      SCOPED_TRACE(Format("caller {} of {}", index, lengths.size()));
      ExpectRight(callers_[index], bound);
    }
  }

 private:
  static std::vector<graph::Port> StatesOf(const Graph& graph) {
    std::vector<graph::Port> ports;
    ports.reserve(graph.states.size());
    for (const graph::State& state : graph.states) ports.push_back(graph.inputs[state.input]);
    return ports;
  }

  Backend& backend_;
  const Graph& graph_;
  StateTable table_;
  std::unique_ptr<Executable> executable_;
  std::deque<Caller> callers_;
  std::mt19937 random_{1};
};

class ExecutableTest : public testing::BackendTest,
                       public ::testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { Open(GetParam()); }

  static Value Weights(graph::Builder& builder, const Shape& shape, int64_t depth) {
    std::vector<float> weights(Elements(shape));
    std::mt19937 random(1);
    for (float& weight : weights)
      weight = std::normal_distribution<float>(0, 2 / std::sqrt(depth))(random);
    return builder.Floats(shape, weights);
  }

  // relu(x w + b), with that many places.
  static Graph Dense(int64_t places, int64_t depth, int64_t outputs) {
    graph::Builder builder;
    const Value x = builder.AddInput({"x", DType::kF32, {places, 1, depth}});
    const Value sums =
        builder.Contract(x, Weights(builder, {outputs, depth}, depth), std::array<int64_t, 1>{2});
    builder.AddOutput("y", DType::kF32,
                      builder.Apply(Op::kRelu, builder.Apply(Op::kAdd, sums, builder.Float(0.5))));
    return std::move(builder).Finish();
  }

  // Adds up the rows of a table that its ids name, and counts its steps.
  static Graph Counter() {
    graph::Builder builder;
    const Value id = builder.AddInput({"id", DType::kI64, {}});
    const Value sum = builder.AddInput({"sum", DType::kF32, {}});
    const Value count = builder.AddInput({"count", DType::kI64, {}});
    builder.set_origin("the lookup");
    const Value next =
        builder.Apply(Op::kAdd, sum, builder.Take(builder.Floats({5}, {1, 2, 3, 4, 5}), 0, id));
    builder.AddOutput("y", DType::kF32, next);
    builder.AddOutput("next_sum", DType::kF32, next);
    builder.AddOutput("next_count", DType::kI64,
                      builder.Apply(Op::kAdd, count, builder.Integer(int64_t{1} << 33)));
    Graph graph = std::move(builder).Finish();
    graph.states = {{1, 1}, {2, 2}};
    return graph;
  }
};

TEST_P(ExecutableTest, RandomGraphsGiveTheInterpretersValuesAloneAndAmongNeighbours) {
  const uint32_t count = testing::CountOfGraphs(48);
  std::vector<int64_t> ragged(37, 2), long_ones = {18, 0, 17, 3, 16};
  ragged[0] = ragged[36] = 5;
  constexpr uint32_t kAtOnce = 8;  // A GPU's kernels take a second to compile.
  for (uint32_t first = 0; first < count && !HasFailure(); first += kAtOnce) {
    std::deque<std::pair<Graph, std::future<Result<std::shared_ptr<const Compiled>>>>> cases;
    for (uint32_t seed = first; seed < first + kAtOnce; ++seed) {
      auto& [graph, compiled] = cases.emplace_back();
      graph = testing::RandomGraph(seed);
      compiled = std::async([this, &graph, seed] {
        return Compile(graph, backend(), {.sizes_vary = seed % 4 == 3});
      });
    }
    for (uint32_t seed = first; auto& [graph, compiled] : cases) {
      SCOPED_TRACE(Format("seed {}", seed++));
      Served served(backend(), graph, ValueOf(compiled.get()));
      for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{2}, ragged, long_ones})
        served.ExpectAllRight(lengths);
    }
  }
}

TEST_P(ExecutableTest, ScansAreRightOverTheStepsOfAChunkAndInALoop) {
  for (uint32_t seed = 0; seed < testing::CountOfGraphs(12) && !HasFailure(); ++seed) {
    SCOPED_TRACE(Format("seed {}", seed));
    const CompileOptions options{.sizes_vary = seed % 4 == 3};
    const Graph step = testing::RandomScans(seed), loop = testing::RandomScansInLoop(seed, 21);
    EXPECT_TRUE(ValueOf(ScheduleSteps(step)).has_value());
    Served(backend(), step, options).ExpectAllRight(std::array<int64_t, 5>{70, 0, 19, 70, 3});
    Served(backend(), loop, options).ExpectAllRight(std::array<int64_t, 2>{1, 1});
  }
}

TEST_P(ExecutableTest, ProductsHoldTheirBoundAtEveryBatchAndDepth) {
  for (const auto [places, depth, outputs] :
       {std::array{1, 257, 258}, {3, 64, 500}, {1, 8192, 40}, {150, 72, 24}}) {
    SCOPED_TRACE(Format("{} x {} -> {}", places, depth, outputs));
    const Graph graph = Dense(places, depth, outputs);
    Served served(backend(), graph);
    for (const int rows : {1, 7, 70, 300, 1100, 4200})
      served.ExpectAllRight(std::vector<int64_t>(rows, 1), 1e-6);
  }
}

TEST_P(ExecutableTest, AGroupedConvolutionWithASecondOperandIsRightForManyRows) {
  for (const auto [width, outputs] : {std::array{44, 130}, {45, 64}, {48, 250}}) {
    graph::Builder builder;
    const Value x = builder.AddInput({"x", DType::kF32, {7, 2, 1, width}});
    const Value h = builder.AddInput({"h", DType::kF32, {3, 2, 1, 70}});
    const Value sums = builder.Apply(
        Op::kAdd,
        builder.Contract(builder.Windows(x, 0, 3, 2, 3, 1),
                         Weights(builder, {3, 2, outputs, width}, 200),
                         std::array<int64_t, 2>{1, 4}),
        builder.Contract(h, Weights(builder, {2, outputs, 70}, 200), std::array<int64_t, 1>{3}));
    builder.AddOutput("y", DType::kF32, builder.Apply(Op::kTanh, sums));
    const Graph graph = std::move(builder).Finish();
    Served(backend(), graph).ExpectAllRight(std::vector<int64_t>(3001, 1), 1e-6);
  }
}

TEST_P(ExecutableTest, RunsThatPauseWhereverTheyCanLeaveEachOtherRight) {
  graph::Builder builder;
  const Value x = builder.Apply(Op::kSigmoid, builder.AddInput({"x", DType::kF32, {9001, 1, 100}}));
  const Value y = builder.Contract(x, Weights(builder, {30, 100}, 100), std::array<int64_t, 1>{2});
  builder.AddOutput("y", DType::kF32, builder.Apply(Op::kRelu, y));
  const Value wide = builder.Apply(Op::kMul, builder.Apply(Op::kAdd, x, builder.Float(2)),
                                   builder.Floats({3, 1}, {1, 2, 3}));
  for (const int64_t axis : {0, 2}) {
    builder.AddOutput("sum", DType::kF32,
                      builder.Reduce(graph::Reduction::kSum, wide, std::array{axis}));
  }
  std::vector graphs = {std::move(builder).Finish()};
  for (uint32_t seed = 0; seed < 8; ++seed) graphs.push_back(testing::RandomGraph(seed));
  graphs.push_back(testing::RandomScans(1));
  for (const Graph& graph : graphs) {
    Served served(backend(), graph);
    const int64_t steps = &graph == graphs.data() ? 1 : 20;
    Caller &one = served.AddCaller(steps), &other = served.AddCaller(steps);
    std::vector rows = {Served::RowOf(one, 0, 0, steps), Served::RowOf(other, 500, 0, steps)};
    const int pauses = served.RunInTurns(rows);
    EXPECT_TRUE(pauses > 0 || graph.states.empty());
    served.ExpectRight(one);
    served.ExpectRight(other);
  }
}

TEST_P(ExecutableTest, ProductsHoldTheBoundsOfLowerPrecisions) {
  const Graph graph = Dense(2, 300, 130);
  for (const auto& [precision, bound] : {std::pair(DType::kF16, 2e-3), {DType::kBF16, 1e-2}}) {
    Served served(backend(), graph, {.precision = precision});
    for (const int rows : {1, 600}) served.ExpectAllRight(std::vector<int64_t>(rows, 1), bound);
  }
}

TEST_P(ExecutableTest, LargeStepsAndLongSumsAreRight) {
  graph::Builder builder;
  const Value x = builder.Apply(Op::kSigmoid, builder.AddInput({"x", DType::kF32, {3000, 100}}));
  for (const std::vector<int64_t>& axes : {std::vector<int64_t>{0}, {1}, {0, 1}}) {
    builder.AddOutput("sum", DType::kF32, builder.Reduce(graph::Reduction::kSum, x, axes));
  }
  const Graph graph = std::move(builder).Finish();
  for (const bool vary : {false, true}) {
    Served(backend(), graph, {.sizes_vary = vary}).ExpectAllRight(std::vector<int64_t>{1, 2}, 1e-6);
  }
}

TEST_P(ExecutableTest, AFaultFailsItsRowAloneAndLeavesItsStateAsItWas) {
  const Graph graph = Counter();
  Served served(backend(), graph);
  std::vector<Caller*> callers;
  std::vector<Row> rows;
  for (int32_t slot = 0; slot < 40; ++slot) {
    callers.push_back(&served.AddCaller(4));
    rows.push_back(Served::RowOf(*callers[slot], slot, 0, 1));
  }
  ASSERT_TRUE(served.Run(rows));
  char& id = callers[7]->inputs[0].bytes[2 * sizeof(int64_t)];
  const char sound = std::exchange(id, 5);
  for (int32_t slot = 0; slot < 40; ++slot) rows[slot] = Served::RowOf(*callers[slot], slot, 1, 3);
  ASSERT_TRUE(served.Run(rows));
  EXPECT_EQ(std::ranges::count_if(rows, [](const Row& row) { return !row.status; }), 1);
  EXPECT_EQ(rows[7].status.error_or(Error()).message,
            "the lookup has an index that is out of range");
  id = sound;
  rows = {Served::RowOf(*callers[7], 7, 1, 3)};
  ASSERT_TRUE(served.Run(rows));
  for (const Caller* caller : callers) served.ExpectRight(*caller);
}

TEST_P(ExecutableTest, ANanStaysInItsRow) {
  const Graph graph = Dense(1, 300, 130);
  Served served(backend(), graph);
  std::vector<Caller*> callers;
  std::vector<Row> rows;
  for (int32_t slot = 0; slot < 20; ++slot) {
    callers.push_back(&served.AddCaller(1));
    rows.push_back(Served::RowOf(*callers[slot], slot, 0, 1));
  }
  std::ranges::fill(callers[3]->inputs[0].bytes, '\xff');
  ASSERT_TRUE(served.Run(rows));
  EXPECT_TRUE(std::isnan(callers[3]->outputs[0].view().ToFloats()[0]));
  callers.erase(callers.begin() + 3);
  for (const Caller* caller : callers) served.ExpectRight(*caller);
}

TEST_P(ExecutableTest, AnInfiniteInputGivesInfinitiesAndNoNan) {
  for (const Graph& graph : {Dense(1, 300, 130), Dense(16, 8, 8)}) {
    Served served(backend(), graph);
    Caller& caller = served.AddCaller(1);
    const float infinity = std::numeric_limits<float>::infinity();
    std::memcpy(caller.inputs[0].bytes.data(), &infinity, sizeof(infinity));
    std::vector rows = {Served::RowOf(caller, 0, 0, 1)};
    ASSERT_TRUE(served.Run(rows));
    const std::vector<float> y = caller.outputs[0].view().ToFloats();
    EXPECT_TRUE(std::ranges::contains(y, infinity));
    EXPECT_TRUE(std::ranges::none_of(y, [](float value) { return std::isnan(value); }));
  }
}

TEST_P(ExecutableTest, AStateThatWasExportedOrForkedGoesOn) {
  const Graph graph = Counter();
  Served served(backend(), graph);
  Caller& caller = served.AddCaller(3);
  std::vector rows = {Served::RowOf(caller, 0, 0, 2)};
  ASSERT_TRUE(served.Run(rows));
  const std::string exported = caller.state;
  rows = {{.state = {.from = 0, .to = 1}}, {.state = {.given = exported, .to = 2}}};
  ASSERT_TRUE(served.Run(rows));
  for (const int32_t slot : {0, 1, 2}) {
    rows = {Served::RowOf(caller, slot, 2, 1)};
    ASSERT_TRUE(served.Run(rows));
    served.ExpectRight(caller);
  }
}

TEST_P(ExecutableTest, ASteadyStreamTakesNoMoreMemory) {
  const Graph graph = testing::RandomGraph(1);
  Served served(backend(), graph);
  const std::vector<int64_t> lengths(50, 2);
  served.ExpectAllRight(lengths);
  served.ExpectAllRight(lengths);
  const int64_t reserved = backend().pool().bytes_reserved();
  for (int round = 0; round < 3; ++round) served.ExpectAllRight(lengths);
  EXPECT_EQ(backend().pool().bytes_reserved(), reserved);
}

TEST_P(ExecutableTest, TheExplanationHasTheGraphAndItsKernels) {
  const Graph graph = Dense(1, 300, 130);
  std::string text;
  RunToEnd(Served(backend(), graph).executable().Explain(4, text));
  EXPECT_TRUE(backend().Finish());
  for (const char* part :
       {"input \"x\"", "product to 130, relu", "4 streams", "product 1 x 300 -> 130"}) {
    EXPECT_TRUE(text.contains(part)) << text;
  }
}

TEST(ScheduleTest, SomeRandomGraphsAreLiftedAndSomeAreNot) {
  std::set<bool> seen;
  for (uint32_t seed = 0; seed < 48; ++seed) {
    const Graph graph = testing::RandomGraph(seed);
    if (!graph.states.empty()) seen.insert(ValueOf(ScheduleSteps(graph)).has_value());
  }
  EXPECT_EQ(seen.size(), 2);
}

std::vector<std::string> Backends() {
  std::vector<std::string> names = {"cpu", "cuda", "cuda_portable"};
  std::ranges::copy(testing::LesserCpuBackends(), std::back_inserter(names));
  return names;
}

INSTANTIATE_TEST_SUITE_P(All, ExecutableTest, ::testing::ValuesIn(Backends()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace rondo::engine

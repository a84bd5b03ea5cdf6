// What can be seen of the GPU's code without a GPU.
#include "engine/cuda/code.h"

#include "engine/cuda/nvrtc.h"
#include "engine/random_graph.h"
#include "graph/builder.h"
#include "graph/schedule.h"
#include "kernels/testing/value_of.h"

namespace rondo::engine::cuda {
namespace {

using graph::Op;
using graph::Value;
using testing::ValueOf;

GpuCode CodeOf(const graph::Graph& graph, bool sizes_vary = false) {
  std::vector<Error> faults;
  return ValueOf(MakeGpuCode(graph, {.sizes_vary = sizes_vary}, /*hopper=*/true, faults));
}

void ExpectCompiles(const GpuCode& code, int capability) {
  EXPECT_EQ(CompileSource(code.source, capability).error_or(Error()).message, "");
}

// A softmax over the steps of x [steps, 24].
graph::Graph Softmax(int64_t steps) {
  graph::Builder builder;
  const Value x = builder.Apply(Op::kExp, builder.AddInput({"x", DType::kF32, {steps, 24}}));
  const Value sum = builder.Reduce(graph::Reduction::kSum, x, std::array<int64_t, 1>{0});
  builder.AddOutput("y", DType::kF32, builder.Apply(Op::kDiv, x, sum));
  return std::move(builder).Finish();
}

TEST(GpuCodeTest, RandomGraphsCompile) {
  for (uint32_t seed = 0; seed < testing::CountOfGraphs(8); ++seed) {
    SCOPED_TRACE(seed);
    const graph::Schedule schedule = ValueOf(ScheduleStep(testing::RandomGraph(seed)));
    for (const graph::Schedule::Stage& stage : schedule.stages) {
      const auto* graph = std::get_if<graph::Graph>(&stage.work);
      if (graph != nullptr) ExpectCompiles(CodeOf(*graph, seed % 4 == 3), seed % 2 == 0 ? 80 : 90);
    }
  }
}

TEST(GpuCodeTest, AWideScanIsOneLaunchOfManyBlocks) {
  graph::Builder builder;
  const Value a = builder.AddInput({"a", DType::kF32, {500, 4096}}),
              b = builder.AddInput({"b", DType::kF32, {500, 4096}}),
              first = builder.AddInput({"first", DType::kF32, {4096}});
  const auto step = [&](auto h, auto slices) {
    return std::vector(
        2, builder.Apply(Op::kAdd, builder.Apply(Op::kMul, slices[0], h[0]), slices[1]));
  };
  builder.AddOutput("y", DType::kF32, builder.Repeat(500, {&first, 1}, std::array{a, b}, step)[1]);
  const GpuCode code = CodeOf(std::move(builder).Finish());
  ASSERT_EQ(code.launch_count, 2);  // The other copies the first state.
  EXPECT_EQ(code.launches[1].report.text, "scan of 500 x 4096");
  EXPECT_EQ(std::get<GeneratedLaunch>(code.launches[1].work).blocks_per_row, 64);
  ExpectCompiles(code, 90);
}

TEST(GpuCodeTest, AScanTakesAllStepsOfAChunkInOneLaunch) {
  for (uint32_t seed = 0; seed < testing::CountOfGraphs(8); ++seed) {
    SCOPED_TRACE(seed);
    const auto schedule = ValueOf(ScheduleSteps(testing::RandomScans(seed)));
    for (const graph::Schedule::Stage& stage : schedule.value_or(graph::Schedule()).stages) {
      const auto* scan = std::get_if<graph::Schedule::Scan>(&stage.work);
      if (scan == nullptr) continue;
      const GpuCode code = CodeOf(scan->cell, seed % 2 == 0);
      EXPECT_TRUE(code.launches.back().report.text.starts_with("scan of")) << Print(scan->cell);
      ExpectCompiles(code, 90);
    }
  }
}

TEST(GpuCodeTest, SmallStepsShareOneLaunchAndNeedNoGlobalMemory) {
  const GpuCode code = CodeOf(Softmax(50));
  EXPECT_EQ(code.launch_count, 1);
  EXPECT_EQ(code.scratch_words, 0);
}

TEST(GpuCodeTest, SizesThatVaryAreNotInTheSource) {
  EXPECT_NE(CodeOf(Softmax(9000)).source, CodeOf(Softmax(9731)).source);
  const GpuCode code = CodeOf(Softmax(9000), /*sizes_vary=*/true);
  EXPECT_EQ(code.source, CodeOf(Softmax(9731), /*sizes_vary=*/true).source);
  ExpectCompiles(code, 90);
}

}  // namespace
}  // namespace rondo::engine::cuda

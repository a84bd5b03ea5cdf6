// Batches of one step, which a back end may fuse, against whole passes of the reference.
#include <gtest/gtest.h>

#include <array>
#include <numeric>
#include <random>
#include <ranges>
#include <tuple>

#include "base/format.h"
#include "kernels/accuracy.h"
#include "kernels/reference/backend.h"
#include "kernels/testing/backends.h"
#include "server/model/stack/stack_runner.h"
#include "server/model/testing.h"

namespace rondo::testing {
namespace {

using Case = std::tuple<std::string_view, Cell, DType>;
using Floats = std::vector<float>;

class OneStep : public BackendTest, public ::testing::WithParamInterface<Case> {
 protected:
  static constexpr int64_t kSteps = 4;

  void SetUp() override { Open(std::get<0>(GetParam())); }

  static DType precision() { return std::get<2>(GetParam()); }
  static BareStack Bare(int64_t inputs, int64_t units, int64_t layers) {
    return RandomStack({{std::get<1>(GetParam()), precision(), inputs, units}, layers, 1});
  }

  Floats Random(int64_t count, float most = 1) {
    Floats values(count);
    for (float& value : values) value = std::uniform_real_distribution(-most, most)(random_);
    return values;
  }
  Linear RandomLinear(int64_t inputs, int64_t outputs, bool bias = true) {
    return {{"weight", {outputs, inputs}, Random(outputs * inputs, 0.3)},
            bias ? Parameter{"bias", {1, outputs}, Random(outputs)} : Parameter()};
  }

  static std::unique_ptr<ModelRunner> Load(Backend& backend, const Model& model) {
    std::unique_ptr<ModelRunner> runner = MakeStackRunner(backend, model);
    RunToEnd(runner->Load());
    EXPECT_TRUE(backend.Finish());
    return runner;
  }

  // As a device does.
  static Reply Run(Backend& backend, ModelRunner& runner, Call call) {
    const std::array<const Call*, 1> calls = {&call};
    runner.Stage(call);
    const bool launched = call.staged && runner.Launch(calls);
    Reply reply;
    if (!launched) RunToEnd(runner.Run(calls, {&reply, 1}));
    EXPECT_TRUE(backend.Finish());
    return launched ? call.staged->TakeReply() : reply;
  }

  // Feeds x, which is [kSteps, batch, ...], a step at a time. Each step leaves a sequence's state
  // in the slot that its neighbour's came from, and the third exports the first sequence's.
  void ExpectStepsEqualOnePass(const BareStack& stack, const Tensor& x) {
    const Model model = ModelOf(stack);
    reference::Backend plain;
    const Floats want =
        Run(plain, *Load(plain, model), ValueOf(Call::Check(model, {.x = x.view()}, {})))
            .tensors.at("y")
            .view()
            .ToFloats();
    const std::unique_ptr<ModelRunner> runner = Load(backend(), model);
    const auto batch = static_cast<int32_t>(x.shape[1]);
    const size_t bytes = x.bytes.size() / kSteps;
    Floats got;
    for (int32_t step = 0; step < kSteps; ++step) {
      Tensor own{x.type, x.shape, x.bytes.substr(step * bytes, bytes)};
      own.shape[0] = 1;
      Call call = ValueOf(Call::Check(model, {.x = own.view()}, {}));
      std::erase_if(call.outputs, [](auto& output) { return output.first != "y"; });
      for (int32_t row = 0; row < batch; ++row) {
        // After the first step, the rows are in another order than the chunks.
        const int32_t chunk = (row + step * (batch / 3)) % batch;
        call.stream_rows.push_back({.from = step == 0 ? StreamRow::kNoSlot : (chunk + step) % batch,
                                    .to = (chunk + step + 1) % batch,
                                    .exported = step == 2 && row == 0,
                                    .chunk = chunk,
                                    .first = chunk});
      }
      const Reply reply = Run(backend(), *runner, call);
      EXPECT_EQ(reply.states.empty(), step != 2);
      std::ranges::copy(reply.tensors.at("y").view().ToFloats(), std::back_inserter(got));
    }
    EXPECT_LE(RelativeError(got, want), BoundsOf(precision()).outputs) << "batch " << batch;
  }

  Tensor RandomX(const BareStack& model, int64_t batch, DType type = DType::kF32) {
    const Shape shape = {kSteps, batch, model.input_size()};
    return Tensor::FromFloats(shape, Random(Elements(shape)), type);
  }

 private:
  std::minstd_rand random_;
};

TEST_P(OneStep, ACallTakesAndReturnsItsStates) {
  for (const auto [inputs, units, batch] : {std::array{1, 1, 2}, {3, 5, 9}, {290, 70, 33}}) {
    const Model model = ModelOf(Bare(inputs, units, 2));
    const std::unique_ptr<ModelRunner> runner = Load(backend(), model);
    const PaddedBatch padded(model, std::vector<int64_t>(batch, 1), 1);
    const Call call = padded.MakeCall(Pass::kForward);
    EXPECT_EQ(padded.Misses(Run(backend(), *runner, call).tensors), "");
    if (model.stack().spec.cell == Cell::kGruResetBefore) continue;
    EXPECT_EQ(runner->KernelFor(std::array{&call}), "fused");
  }
}

TEST_P(OneStep, StatesGoFromSlotToSlotInEveryBatchAndType) {
  BareStack model = Bare(20, 24, 2);
  model.after = {RandomLinear(24, 7)};
  for (const int64_t batch : {1, 8, 70, 700, 1025, 4097})
    ExpectStepsEqualOnePass(model, RandomX(model, batch));
  ExpectStepsEqualOnePass(model, RandomX(model, 5, precision()));
  ExpectStepsEqualOnePass(model, RandomX(model, 5, DType::kF64));
}

TEST_P(OneStep, ALargeBatchOfWideLayersMeetsTheBound) {
  if (std::get<0>(GetParam()) != "cuda") GTEST_SKIP() << "it is for a GPU's large tiles";
  const BareStack model = Bare(40, Gates(std::get<1>(GetParam())) == 1 ? 300 : 75, 2);
  ExpectStepsEqualOnePass(model, RandomX(model, 3001, precision()));
}

TEST_P(OneStep, AForkKeepsItsStateWhileItsParentGoesOn) {
  const Model model = ModelOf(Bare(20, 24, 2));
  const std::unique_ptr<ModelRunner> runner = Load(backend(), model);
  const Tensor x = RandomX(model.stack(), 1);
  const auto run = [&](const std::vector<std::pair<StreamRow, int64_t>>& rows) {
    Call call = ValueOf(Call::Check(model, {.x = x.view()}, {}));
    std::erase_if(call.outputs, [](auto& output) { return output.first != "y"; });
    call.lengths.clear();
    call.tokens = 0;
    for (const auto& [row, length] : rows) call.AddRow(row, length);
    return Run(backend(), *runner, call).states;
  };
  run({{{.to = 0}, 1}});
  const std::string parent = run({{{.from = 0, .to = 0, .exported = true}, 1}});
  run({{{.from = 0, .to = 0}, 2}, {{.from = 0, .to = 1}, 0}});
  run({{{.from = 1, .to = 2}, 0}});
  const std::string moved = run({{{.from = 2, .to = 2, .exported = true}, 2}});
  EXPECT_EQ(run({{{.from = 1, .exported = true}, 0}}), parent);
  EXPECT_EQ(run({{{.from = 0, .exported = true}, 0}}), moved);
  EXPECT_NE(moved, parent);
}

TEST_P(OneStep, LiveSequencesAreExportedFromTheirSlotsWithNoMoreMemory) {
  constexpr int32_t kBatch = 300, kLayers = 2;
  const Model model = ModelOf(Bare(20, 24, kLayers));
  const Tensor all = RandomX(model.stack(), kBatch);
  const auto part = [&](int64_t steps, int64_t first, int64_t rows) {
    const int64_t bytes = model.signature.input_size * SizeOf(all.type);
    return Tensor{all.type,
                  {steps, rows, model.signature.input_size},
                  all.bytes.substr(first * bytes, steps * rows * bytes)};
  };
  reference::Backend plain;
  const Tensor both = part(2, 0, kBatch);
  const NamedTensors want =
      Run(plain, *Load(plain, model), ValueOf(Call::Check(model, {.x = both.view()}, {}))).tensors;

  const std::unique_ptr<ModelRunner> runner = Load(backend(), model);
  // The slots run the other way, and each third sequence is exported after its second step.
  const auto step = [&](int32_t position, int32_t first, int32_t end) {
    const Tensor x = part(1, position * kBatch + first, end - first);
    Call call = ValueOf(Call::Check(model, {.x = x.view()}, {}));
    std::erase_if(call.outputs, [](auto& output) { return output.first != "y"; });
    for (int32_t row = first; row < end; ++row) {
      call.stream_rows.push_back({.from = position == 0 ? StreamRow::kNoSlot : kBatch - 1 - row,
                                  .to = kBatch - 1 - row,
                                  .exported = position == 1 && row % 3 == 0,
                                  .chunk = row - first,
                                  .first = row - first});
    }
    const Reply reply = Run(backend(), *runner, call);
    return TensorView{DType::kF32, {std::ssize(reply.states) / 4}, reply.states}.ToFloats();
  };
  // The table then has a spare row for each of a whole batch.
  for (int round = 0; round < 2; ++round) step(0, 0, kBatch);
  Floats got = step(1, 0, 1);
  const int64_t reserved = backend().pool().bytes_reserved();
  for (const auto [first, end] : {std::array{1, 8}, {8, 100}, {100, kBatch}}) {
    std::ranges::copy(step(1, first, end), std::back_inserter(got));
  }
  if (model.stack().spec.cell != Cell::kGruResetBefore) {
    EXPECT_EQ(backend().pool().bytes_reserved(), reserved);
  }

  Floats states;
  for (int64_t row = 0; row < kBatch; row += 3) {
    for (const char* name : {"hn", "cn"}) {
      const Floats values = want.contains(name) ? want.at(name).view().ToFloats() : Floats();
      for (int64_t at = row * 24; at < std::ssize(values); at += int64_t{kBatch} * 24) {
        std::copy_n(&values[at], 24, std::back_inserter(states));
      }
    }
  }
  ASSERT_EQ(got.size(), states.size());
  EXPECT_LE(RelativeError(got, states), BoundsOf(precision()).outputs);
}

TEST_P(OneStep, RowsThatOpenOrHaveNoStepOrSeveralShareTheFusedKernel) {
  constexpr int32_t kBatch = 45;
  const BareStack by_values = Bare(20, 24, 2);
  BareStack by_ids = by_values;
  by_ids.embedding = {"embedding", {kSteps * kBatch, 20}, Random(kSteps * kBatch * 20)};
  by_ids.after = {LastStep(), RandomLinear(24, 7)};
  std::vector<int64_t> ids(kSteps * kBatch);
  std::iota(ids.rbegin(), ids.rend(), 0);
  for (const auto& [stack, x] : {std::pair(by_values, RandomX(by_values, kBatch)),
                                 {by_ids, Tensor::FromIntegers({kSteps, kBatch}, ids)}}) {
    const Model model = ModelOf(stack);
    reference::Backend plain;
    const auto runner = Load(backend(), model), general = Load(plain, model);
    for (const int64_t choices : {kSteps + 1, int64_t{1}, int64_t{3}, int64_t{2}}) {
      // A call that gives its last states takes the general pass.
      Call with_states = ValueOf(Call::Check(model, {.x = x.view()}, {}));
      with_states.lengths.clear();
      for (int32_t row = 0; row < kBatch; ++row) {
        const bool opens = choices > kSteps || row % 7 == choices;
        with_states.AddRow({.from = opens ? StreamRow::kNoSlot : (row + 1) % kBatch,
                            .to = row,
                            .exported = row % 4 == 0,
                            .chunk = row,
                            .first = row * kSteps},
                           row % choices);
      }
      Call call = with_states;
      std::erase_if(call.outputs, [](auto& output) { return output.first != "y"; });
      EXPECT_NE(general->KernelFor(std::array<const Call*, 1>{&with_states}), "fused");
      if (stack.spec.cell != Cell::kGruResetBefore) {
        Call staged = call;
        runner->Stage(staged);
        EXPECT_EQ(runner->KernelFor(std::array<const Call*, 1>{&staged}), "fused");
      }
      const auto values = [](const Reply& reply) {
        const std::string bytes = reply.states + reply.tensors.at("y").bytes;
        return TensorView{DType::kF32, {std::ssize(bytes) / 4}, bytes}.ToFloats();
      };
      EXPECT_LE(RelativeError(values(Run(backend(), *runner, call)),
                              values(Run(plain, *general, with_states))),
                BoundsOf(precision()).outputs);
    }
  }
}

TEST_P(OneStep, TheLayersAroundTheStackApply) {
  BareStack model = Bare(12, 40, 1);
  model.before = {RandomLinear(37, 12, false), Activation::kTanh};
  model.after = {Activation::kRelu, RandomLinear(40, 33), Activation::kSigmoid,
                 RandomLinear(33, 3)};
  ExpectStepsEqualOnePass(model, RandomX(model, 11));

  model.embedding = {"embedding", {50, 37}, Random(int64_t{50} * 37)};
  std::vector<int64_t> ids(kSteps * 11);
  std::iota(ids.rbegin(), ids.rend(), 2);
  ExpectStepsEqualOnePass(model, Tensor::FromIntegers({kSteps, 11}, ids));

  model.after.emplace_back(Activation::kSoftmax);
  ExpectStepsEqualOnePass(model, RandomX(model, 11));
}

INSTANTIATE_TEST_SUITE_P(, OneStep,
                         ::testing::Combine(::testing::Values("reference", "cuda", "cuda_stepwise"),
                                            ::testing::ValuesIn(kCells),
                                            ::testing::Values(DType::kF32, DType::kF16,
                                                              DType::kBF16)),
                         [](const auto& info) {
                           return Format("{}_{}_{}", std::get<0>(info.param),
                                         Name(std::get<1>(info.param)),
                                         Name(std::get<2>(info.param)));
                         });

}  // namespace
}  // namespace rondo::testing

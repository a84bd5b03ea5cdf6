// What a caller's own layout is owed, on every back end.
#include "server/model/stack/stack_runner.h"

#include <gtest/gtest.h>

#include <tuple>

#include "base/format.h"
#include "kernels/testing/backends.h"
#include "server/model/testing.h"

namespace rondo::testing {
namespace {

using Case = std::tuple<std::string_view, DType>;

class StackRunner : public BackendTest, public ::testing::WithParamInterface<Case> {
 protected:
  void SetUp() override {
    Open(std::get<0>(GetParam()));
    if (IsSkipped() || HasFailure()) return;
    runner_ = MakeStackRunner(backend(), model_);
    RunToEnd(runner_->Load());
    ASSERT_TRUE(backend().Finish());
  }

  // Runs them as one batch, in both passes.
  void Check(const std::vector<PaddedBatch>& batches) {
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      std::vector<std::string_view> wanted;
      if (pass == Pass::kBackward && batches.size() > 1) wanted = {"dx", "dh0", "dc0"};
      std::vector<Call> calls(batches.size());
      std::vector<const Call*> pointers(batches.size());
      for (size_t i = 0; i < batches.size(); ++i)
        pointers[i] = &(calls[i] = batches[i].MakeCall(pass, wanted));
      std::vector<Reply> replies(calls.size());
      RunToEnd(runner_->Run(pointers, replies));
      ASSERT_TRUE(backend().Finish());
      for (size_t i = 0; i < batches.size(); ++i) {
        EXPECT_EQ(replies[i].tensors.size(), calls[i].outputs.size());
        EXPECT_EQ(batches[i].Misses(replies[i].tensors), "") << "call " << i;
      }
    }
  }

  const Model model_ = RandomModel({{Cell::kLstm, std::get<1>(GetParam()), 48, 24}, 2, 2});
  std::unique_ptr<ModelRunner> runner_;
};

TEST_P(StackRunner, EachRowEqualsItsSoloRunHoweverFarItIsPadded) {
  Check({{model_, {3, 1, 4, 2}, 4}});
  Check({{model_, {3, 1, 4, 2}, 50}});
}

TEST_P(StackRunner, PaddingIsZeroRightAfterALargeRequest) {
  Check({{model_, std::vector<int64_t>(16, 20), 20}});
  Check({{model_, {2, 1}, 4}});
}

TEST_P(StackRunner, AnEmptyRowReturnsItsInitialState) { Check({{model_, {3, 0}, 3}}); }

TEST_P(StackRunner, NoStepsAndNoRowsAreAnswered) {
  Check({{model_, {0, 0}, 0}});
  Check({{model_, {}, 3}});
}

TEST_P(StackRunner, BatchFirstIsHonouredWhenTheSizesAreEqualAndWhenNot) {
  Check({{model_, {3, 3, 3}, 3, true}});
  Check({{model_, {3, 3}, 3, true}});
}

TEST_P(StackRunner, CallsOfDifferentLayoutsAndTypesShareABatch) {
  Check(
      {{model_, {1}, 1}, {model_, {7, 0, 5}, 8, true}, {model_, {32, 2}, 32, false, DType::kF64}});
}

INSTANTIATE_TEST_SUITE_P(, StackRunner,
                         ::testing::Combine(::testing::ValuesIn(kBackends),
                                            ::testing::Values(DType::kF32, DType::kF16)),
                         [](const auto& info) {
                           return Format("{}_{}", std::get<0>(info.param),
                                         Name(std::get<1>(info.param)));
                         });

}  // namespace
}  // namespace rondo::testing

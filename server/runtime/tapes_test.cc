#include "server/runtime/tapes.h"

#include <gmock/gmock.h>

#include "server/model/testing.h"
#include "server/runtime/testing.h"

namespace rondo::testing {
namespace {

using ::testing::HasSubstr;

class TapesTest : public DevicesTest {
 protected:
  void SetUp() override {
    DevicesTest::SetUp();
    if (!runtime_) return;
    version_ = &Serve(RandomModel({{Cell::kLstm, DType::kF32, 3, 5}, 2, 2}));
    batch_ =
        std::make_unique<PaddedBatch>(*version_->model, std::vector<int64_t>{4, 0, 6}, 6, true);
  }

  std::shared_ptr<Tape> Record() {
    Job job{batch_->MakeCall(Pass::kForward)};
    job.loaded = version_->Least(&Device::jobs);
    auto tape = std::make_shared<Tape>(job.loaded, job.call);
    EXPECT_EQ(batch_->Misses(ValueOf(Submit(std::move(job)).get()).tensors), "");
    return tape;
  }

  // The error, or the gradients that miss their bounds.
  std::string Spend(Tapes& tapes, const std::string& handle, std::string_view caller = "a",
                    std::vector<std::string_view> gradients = {}) {
    const Request whole = batch_->MakeRequest(Pass::kBackward);
    auto spent = tapes.Spend(
        caller, handle, "random",
        {.dy = whole.dy, .dhn = whole.dhn, .dcn = whole.dcn, .gradients = std::move(gradients)},
        {});
    if (!spent) return spent.error().message;
    auto outcome = Submit({.call = spent->second, .loaded = spent->first->loaded()});
    return batch_->Misses(ValueOf(outcome.get()).tensors);
  }

  const Version* version_ = nullptr;
  std::unique_ptr<PaddedBatch> batch_;
};

TEST_P(TapesTest, ATapeGivesEveryGradientOnceAndToItsOwnCaller) {
  Tapes tapes({});
  const std::string first = tapes.Keep("a", Record());
  const std::string second = tapes.Keep("a", Record());
  EXPECT_THAT(Spend(tapes, first, "b"), HasSubstr("is gone"));
  EXPECT_THAT(Spend(tapes, first, "a", {"dz"}), HasSubstr("no gradient"));
  EXPECT_EQ(Spend(tapes, first), "");
  EXPECT_EQ(Spend(tapes, second, "a", {"dx"}), "");
  EXPECT_THAT(Spend(tapes, first), HasSubstr("is spent"));
  EXPECT_THAT(Spend(tapes, "other-1/2"), HasSubstr(R"(another replica, "other-1")"));
  EXPECT_EQ(tapes.bytes(), 0);
}

TEST_P(TapesTest, TheOldestGoPastTheLimitsOfBytesAndAge) {
  Record();  // A first pass may leave scratch memory behind.
  const int64_t bytes = Record()->bytes();
  Clock::time_point now;
  Tapes tapes({bytes * 7 / 2, bytes * 5 / 2, Seconds(5), [&] { return now; }});
  const std::string oldest = tapes.Keep("b", Record());
  const std::string own = tapes.Keep("a", Record());
  tapes.Keep("a", Record());
  const std::string kept = tapes.Keep("a", Record());
  EXPECT_EQ(tapes.size(), 3);
  EXPECT_THAT(Spend(tapes, own), HasSubstr("is gone"));
  tapes.Keep("c", Record());
  EXPECT_THAT(Spend(tapes, oldest, "b"), HasSubstr("is gone"));
  EXPECT_EQ(Spend(tapes, kept), "");
  now += std::chrono::seconds(6);
  tapes.Expire();
  EXPECT_EQ(tapes.size(), 0);
  EXPECT_EQ(Tapes({bytes / 2}).Keep("a", Record()), "");
}

INSTANTIATE_TEST_SUITE_P(Devices, TapesTest, DeviceLists(), DeviceListName);

}  // namespace
}  // namespace rondo::testing

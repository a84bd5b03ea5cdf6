// Scheduling, with a runner that does each window only when the test lets it.
#include "server/runtime/device.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <semaphore>

#include "kernels/cpu/backend.h"
#include "server/runtime/testing.h"
#include "server/runtime/watchdog.h"

namespace rondo {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Steps = std::vector<int64_t>;

constexpr int64_t kLong = 3 * Layer::kMaxSteps;

class FakeBackend : public cpu::Backend {
 public:
  FakeBackend() : cpu::Backend({}) {}
  bool broken() const override { return is_broken; }

  int64_t Mark() override { return ++marks; }
  bool Reached(int64_t mark) override {
    if (is_broken) Record(Fail(Code::kInternal, "it has fallen off the bus"));
    return !ok() || mark <= reached;
  }

  std::atomic<bool> is_broken = false;
  std::atomic<int64_t> marks = 0, reached = 0;
};

struct FakeStagedCall : StagedCall {
  Reply TakeReply() override { return {.states = "staged"}; }
};

class DeviceTest : public ::testing::Test {
 protected:
  class FakeRunner : public ModelRunner {
   public:
    explicit FakeRunner(DeviceTest& test) : test_(test) {}
    Resumable Load() override { co_return; }
    std::string_view kernel(Pass /*pass*/, int64_t /*batch*/, int64_t /*steps*/) const override {
      return "fake";
    }
    Resumable Explain(const Call& /*call*/, int64_t /*streams*/, std::string& /*text*/) override {
      co_return;
    }

    void Stage(Call& call) override {
      if (!call.stream_rows.empty()) call.staged = std::make_shared<FakeStagedCall>();
    }
    bool Launch(std::span<const Call* const> calls) override {
      test_.windows_.emplace_back(calls.size(), 0);
      test_.backend_->Record(std::exchange(test_.next_status_, {}));
      test_.entered_.release();
      return true;
    }

    Resumable Run(std::span<const Call* const> calls, std::span<Reply> /*replies*/) override {
      Steps steps;
      for (const Call* call : calls) steps.push_back(call->steps);
      for (int64_t done = 0; done < std::ranges::max(steps); done += Layer::kMaxSteps) {
        if (done > 0) co_yield {};
        test_.windows_.push_back(steps);
        test_.entered_.release();
        test_.permits_.acquire();
        test_.backend_->Record(std::exchange(test_.next_status_, {}));
      }
    }

   private:
    DeviceTest& test_;
  };

  DeviceTest() {
    const auto open = [&] {
      auto backend = std::make_unique<FakeBackend>();
      backend_ = backend.get();
      return backend;
    };
    device_ = *Device::Start(open, {.name = "cpu",
                                    .max_jobs = 6,
                                    .max_bytes = 10 * kLong,
                                    .stuck_limit = 3 * Watchdog::kPeriod});
    loaded_ =
        *device_->Load(model_, [&](auto&&...) { return std::make_unique<FakeRunner>(*this); });
  }

  std::future<Result<Outcome>> Submit(int64_t steps, bool weight_gradients = false) {
    return testing::Submit({.call = {.steps = steps,
                                     .lengths = {steps},
                                     .tokens = steps,
                                     .weight_gradients = weight_gradients,
                                     .bytes = steps},
                            .abandoned = [=, this] { return steps == abandoned_steps_; },
                            .loaded = loaded_});
  }

  std::future<Result<Outcome>> SubmitStaged() {
    return testing::Submit(
        {.call = {.steps = 1, .lengths = {1}, .stream_rows = {StreamRow()}}, .loaded = loaded_});
  }

  // Returns once the device is held inside that job's first window.
  std::future<Result<Outcome>> Hold(int64_t steps) {
    std::future<Result<Outcome>> future = Submit(steps);
    entered_.acquire();
    return future;
  }

  void Drain() {
    permits_.release(100);
    backend_->reached = 100;
    loaded_.reset();
    device_.reset();
  }

  const std::shared_ptr<const Model> model_ = std::make_shared<Model>();
  std::counting_semaphore<> entered_{0}, permits_{0};
  std::vector<Steps> windows_;  // For each window, the steps of its batch's calls.
  std::atomic<int64_t> abandoned_steps_ = -1;
  Status next_status_;
  FakeBackend* backend_ = nullptr;
  std::unique_ptr<Device> device_;
  std::shared_ptr<LoadedModel> loaded_;
};

TEST_F(DeviceTest, WorkThatArrivesDuringABatchFormsTheNext) {
  Hold(2);
  Submit(1);
  Submit(7);
  auto last = Submit(32);
  Drain();
  EXPECT_THAT(windows_, ElementsAre(Steps{2}, Steps{1, 7, 32}));
  EXPECT_EQ(last.get()->batch_size, 3);
}

TEST_F(DeviceTest, OneStagedBatchIsLaunchedBehindAnotherAndTheRestFormTheNext) {
  auto first = SubmitStaged();
  entered_.acquire();
  auto second = SubmitStaged();
  entered_.acquire();
  SubmitStaged();
  SubmitStaged();
  EXPECT_EQ(first.wait_for(Seconds(0)), std::future_status::timeout);
  backend_->reached = 1;
  EXPECT_EQ(first.get()->states, "staged");
  entered_.acquire();
  EXPECT_EQ(second.wait_for(Seconds(0)), std::future_status::timeout);
  Drain();
  EXPECT_THAT(windows_, ElementsAre(Steps{0}, Steps{0}, Steps{0, 0}));
}

TEST_F(DeviceTest, AStagedBatchThatFindsNoMemoryRunsAgainJobByJob) {
  for (int batch = 0; batch < 2; ++batch) {
    SubmitStaged();
    entered_.acquire();
  }
  next_status_ = Fail(Code::kResourceExhausted, "no memory");
  auto one = SubmitStaged(), other = SubmitStaged();
  Drain();
  EXPECT_TRUE(one.get() && other.get());
  EXPECT_THAT(windows_, ElementsAre(Steps{0}, Steps{0}, Steps{0, 0}, Steps{1}, Steps{1}));
}

TEST_F(DeviceTest, AReplyAmongOthersIsDeliveredAtItsOrigin) {
  struct Origin : Executor {
    void Execute(std::move_only_function<void()> task) override {
      given.set_value(std::move(task));
    }
    std::promise<std::move_only_function<void()>> given;
  } origin;
  auto coming = origin.given.get_future();
  Hold(1);
  auto own =
      testing::Submit({.call = {.steps = 1, .lengths = {1}}, .loaded = loaded_, .origin = &origin});
  auto other = Submit(1);
  permits_.release(2);
  EXPECT_EQ(other.get()->batch_size, 2);
  std::move_only_function<void()> task = coming.get();
  EXPECT_EQ(own.wait_for(Seconds(0)), std::future_status::timeout);
  task();
  EXPECT_TRUE(own.get());
  Drain();
}

TEST_F(DeviceTest, WhatADeviceHasLaunchedFailsWithIt) {
  auto launched = SubmitStaged();
  entered_.acquire();
  backend_->is_broken = true;
  EXPECT_EQ(launched.get().error().code, Code::kUnavailable);
  EXPECT_FALSE(device_->health());
  Drain();
}

TEST_F(DeviceTest, ACallThatWantsWeightGradientsRunsAlone) {
  Hold(1);
  Submit(2);
  Submit(3, true);
  Submit(4, true);
  Submit(5);
  Drain();
  EXPECT_THAT(windows_, ElementsAre(Steps{1}, Steps{2, 5}, Steps{3}, Steps{4}));
}

TEST_F(DeviceTest, ShortWorkRunsBetweenTheWindowsOfLongWork) {
  Hold(kLong);
  Submit(1);
  Drain();
  EXPECT_THAT(windows_, ElementsAre(Steps{kLong}, Steps{1}, Steps{kLong}, Steps{kLong}));
}

TEST_F(DeviceTest, LongWorkDoesNotWaitForFarLongerWork) {
  Hold(5 * kLong);
  Submit(kLong);
  Submit(kLong - 1);
  Drain();
  EXPECT_EQ(windows_[1], (Steps{kLong, kLong - 1}));
}

TEST_F(DeviceTest, AbandonedWorkLeavesTheQueueWhileItsLaneIsBusy) {
  Hold(kLong);
  auto dropped = Submit(kLong - 1);
  abandoned_steps_ = kLong - 1;
  permits_.release();
  EXPECT_EQ(dropped.get().error().code, Code::kCancelled);
  EXPECT_EQ(device_->jobs(), 1);
  Drain();
}

TEST_F(DeviceTest, TooManyBytesAreRefusedUnlessTheyComeAlone) {
  auto alone = Hold(11 * kLong);
  const Error error = Submit(kLong).get().error();
  auto small = Submit(1);
  Drain();
  EXPECT_TRUE(alone.get() && small.get());
  EXPECT_THAT(error.message, HasSubstr("--max-queue-bytes"));
}

TEST_F(DeviceTest, AReplyCountsForAsLongAsItsOutcomeIsKept) {
  permits_.release(100);
  std::vector<Result<Outcome>> unwritten = {Submit(4 * kLong).get(), Submit(4 * kLong).get()};
  EXPECT_THAT(Submit(4 * kLong).get().error().message, HasSubstr("--max-queue-bytes"));
  unwritten.pop_back();
  EXPECT_TRUE(Submit(4 * kLong).get());
}

TEST_F(DeviceTest, ABatchThatRunsOutOfMemoryIsRunJobByJob) {
  Hold(1);
  auto first = Submit(2);
  auto second = Submit(3);
  permits_.release();
  entered_.acquire();
  next_status_ = Fail(Code::kResourceExhausted, "out of memory");
  Drain();
  EXPECT_THAT(windows_, ElementsAre(Steps{1}, Steps{2, 3}, Steps{2}, Steps{3}));
  EXPECT_TRUE(first.get() && second.get());
}

TEST_F(DeviceTest, AbandonedWorkNeverRuns) {
  Hold(1);
  auto dropped = Submit(2);
  Submit(3);
  abandoned_steps_ = 2;
  Drain();
  EXPECT_THAT(windows_, ElementsAre(Steps{1}, Steps{3}));
  EXPECT_EQ(dropped.get().error().code, Code::kCancelled);
}

TEST_F(DeviceTest, AbandonedLongWorkStopsAfterItsWindow) {
  auto dropped = Hold(kLong);
  abandoned_steps_ = kLong;
  Drain();
  EXPECT_EQ(windows_.size(), 1);
  EXPECT_EQ(dropped.get().error().code, Code::kCancelled);
}

TEST_F(DeviceTest, AFullQueueRefusesAtOnce) {
  Hold(1);
  for (int i = 0; i < 5; ++i) Submit(1);
  const Error error = Submit(1).get().error();
  Drain();
  EXPECT_EQ(error.code, Code::kResourceExhausted);
  EXPECT_THAT(error.message, HasSubstr("--max-queue"));
}

TEST_F(DeviceTest, AFailureEndsItsBatchAndNotTheNext) {
  auto failed = Hold(1);
  auto next = Submit(2);
  next_status_ = Fail(Code::kResourceExhausted, "out of memory");
  permits_.release(2);
  EXPECT_EQ(failed.get().error().message, "out of memory");
  EXPECT_TRUE(next.get());
  EXPECT_TRUE(device_->health());
}

TEST_F(DeviceTest, ADeviceThatFailsForGoodSendsItsCallersElsewhereAndAlertsTheWatchdog) {
  auto failed = Hold(1);
  next_status_ = Fail(Code::kInternal, "an illegal address");
  backend_->is_broken = true;
  permits_.release();
  EXPECT_EQ(failed.get().error().code, Code::kUnavailable);
  EXPECT_THAT(Watchdog({device_.get()}).Look().error().message,
              HasSubstr("cpu has failed for good: an illegal address"));
}

TEST_F(DeviceTest, LongWorkIsNotStuckButAWindowThatNeverEndsIs) {
  Watchdog watchdog({device_.get()});
  Hold(kLong);
  for (int window = 0; window < 3; ++window) {
    if (window > 0) {
      permits_.release();
      entered_.acquire();
    }
    for (int look = 0; look < 3; ++look) EXPECT_TRUE(watchdog.Look());
  }
  EXPECT_THAT(watchdog.Look().error().message, HasSubstr("stuck for 0.75 s (--stuck-seconds)"));
  Drain();
}

TEST_F(DeviceTest, AnIdleDeviceIsNotStuck) {
  while (device_->pulse()) std::this_thread::yield();
  Watchdog watchdog({device_.get()});
  for (int look = 0; look < 10; ++look) EXPECT_TRUE(watchdog.Look());
}

}  // namespace
}  // namespace rondo

#include <gtest/gtest.h>

#include <condition_variable>
#include <future>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "server/telemetry/tracing/request_tracer.h"

namespace rondo {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using Batch = std::span<const TracedRequest>;

constexpr std::string_view kIds = "-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-";
constexpr TraceParent kSampled{{0x0af7651916cd43dd, 0x8448eb211c80319c}, 0xb7ad6b7169203331, true};
constexpr TraceParent kUnsampled{{1, 2}, 3, false};

std::optional<TraceParent> Parse(std::string_view version, std::string_view rest) {
  return TraceParent::Parse(std::string(version).append(kIds).append(rest));
}

TEST(TraceParentTest, ItHasItsIdsAndTheLowestFlag) {
  EXPECT_EQ(Parse("00", "01"), kSampled);
  EXPECT_EQ(Parse("00", "03"), kSampled);
  EXPECT_EQ(Parse("00", "02"), TraceParent(kSampled.trace, kSampled.span, false));
  EXPECT_EQ(Parse("cc", "01-later"), kSampled);
  EXPECT_EQ(kSampled.TraceText(), kIds.substr(1, 32));
}

TEST(TraceParentTest, AnInvalidOneIsIgnored) {
  for (const char* rest : {"", "1", "0g", "0A", "01-later", "011"}) EXPECT_FALSE(Parse("00", rest));
  for (const char* version : {"", "0", "ff", "000"}) EXPECT_FALSE(Parse(version, "01"));
  EXPECT_FALSE(Parse("cc", "01later"));
  EXPECT_FALSE(TraceParent::Parse(""));
  EXPECT_FALSE(TraceParent::Parse("00-00000000000000000000000000000000-b7ad6b7169203331-01"));
  EXPECT_FALSE(TraceParent::Parse("00-0af7651916cd43dd8448eb211c80319c-0000000000000000-01"));
}

size_t CountChosen(Sampler& sampler, int requests, const Sampler::Request& request) {
  size_t count = 0;
  for (int index = 0; index < requests; ++index) count += sampler.Choose(request).size();
  return count;
}

TEST(SamplerTest, ACallersDecisionHoldsAtAnyRatio) {
  const std::vector parents{kUnsampled, kSampled, kSampled};
  for (const double ratio : {0.0, 1.0}) {
    Sampler sampler({.ratio = ratio});
    EXPECT_EQ(sampler.Choose({parents}), std::vector{kSampled});
    EXPECT_TRUE(sampler.Choose({{&kUnsampled, 1}}).empty());
    EXPECT_EQ(CountChosen(sampler, 1000, {}), 1000 * ratio);
  }
}

TEST(SamplerTest, TheRatioIsOfRequestsWithNoParent) {
  Sampler sampler({.ratio = 0.25});
  EXPECT_NEAR(CountChosen(sampler, 10'000, {}), 2500, 400);  // Nine standard deviations.
}

TEST(SamplerTest, AParentOrAStreamGetsFewMessagesAndAsManyMoreThatAreNotable) {
  Sampler sampler({.max_messages = 3});
  const std::span parent(&kSampled, 1);
  EXPECT_EQ(CountChosen(sampler, 10, {parent, 1}), 3);
  EXPECT_EQ(CountChosen(sampler, 10, {parent, 2}), 0);
  EXPECT_EQ(CountChosen(sampler, 10, {parent, 1, true}), 3);
  EXPECT_EQ(CountChosen(sampler, 10, {parent}), 10);
  for (const uint64_t stream : {1, 2}) EXPECT_EQ(CountChosen(sampler, 10, {{}, stream}), 3);
}

TEST(SamplerTest, OnlyAParentThatHasGoneQuietIsForgotten) {
  Sampler sampler({.max_messages = 1});
  EXPECT_EQ(CountChosen(sampler, 1, {{}, 1}) + CountChosen(sampler, 1, {{}, 2}), 2);
  for (uint64_t stream = 3; stream < 3 * Sampler::kRememberedParents; ++stream) {
    sampler.Choose({{}, stream});
    if (stream % 1000 == 0) sampler.Choose({{}, 1});
  }
  EXPECT_EQ(CountChosen(sampler, 1, {{}, 1}), 0);
  EXPECT_EQ(CountChosen(sampler, 1, {{}, 2}), 1);
}

TEST(SlowLogTest, APeriodHasFewLinesAndTheNextSaysHowManyItLeftOut) {
  SlowLogLimit limit;
  const RequestRecord::Time start(1h);
  for (int line = 0; line < SlowLogLimit::kLines; ++line) EXPECT_EQ(limit.TakeLine(start), 0);
  for (int line = 0; line < 7; ++line) EXPECT_FALSE(limit.TakeLine(start + 9s));
  EXPECT_EQ(limit.TakeLine(start + 10s), 7);
  EXPECT_EQ(limit.TakeLine(start + 10s), 0);
}

TEST(SlowLogTest, ALineHasTheBreakdown) {
  const RequestRecord::Time start(1h);
  RequestRecord request{"Forward", "grpc", "a\nb", {}, start, start + 1500ms};
  request.batch = {start + 300ms, start + 1400ms, 200ms, 50ms, 2, 16, "cpu", "avx2"};
  EXPECT_EQ(DescribeSlowRequest(request, &kSampled, 7),
            R"(slow request: Forward over grpc for "a\nb" took 1500.00 ms: wait 300.00 ms (queue )"
            "200.00 ms, preparation 50.00 ms), batch 1100.00 ms (size 16, version 2, cpu, avx2), "
            "reply 100.00 ms; trace 0af7651916cd43dd8448eb211c80319c; 7 more since the last such "
            "line");
}

void Push(TraceQueue& queue, int count) {
  for (int index = 0; index < count; ++index)
    queue.Push({kSampled, std::make_shared<RequestRecord>()});
}

void AwaitSpans(const TraceQueue& queue, int64_t count) {
  while (queue.exported_spans() + queue.dropped_spans() < count) std::this_thread::sleep_for(1ms);
}

TEST(TraceQueueTest, ACollectorThatNeverAnswersHoldsUpNeitherARequestNorTheEnd) {
  std::promise<void> called;
  const auto hang = [&](Batch /*batch*/, const std::stop_token& cancel) -> Result<int64_t> {
    called.set_value();
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait(lock, cancel, [] { return false; });
    return Fail(Code::kCancelled, "cancelled");
  };
  TraceQueue queue(hang, {.capacity = 4, .batch = 1, .last_patience = 1ms});
  Push(queue, 1);
  called.get_future().wait();
  Push(queue, 10);
  EXPECT_EQ(queue.dropped_spans(), 6);
}

TEST(TraceQueueTest, WhatWaitsAtTheEndIsExported) {
  std::vector<size_t> sizes;
  const auto take = [&](Batch batch, const std::stop_token& /*cancel*/) -> Result<int64_t> {
    sizes.push_back(batch.size());
    return 0;
  };
  {
    TraceQueue queue(take, {.batch = 4, .period = 1h, .last_patience = 1h});
    Push(queue, 10);
  }
  EXPECT_EQ(sizes, (std::vector<size_t>{4, 4, 2}));
}

TEST(TraceQueueTest, OnlyACollectorThatIsAwayIsTriedAgainAndNotForEver) {
  const Result<int64_t> away = Fail(Code::kUnavailable, "away");
  const std::vector<Result<int64_t>> answers{away, 0, away, away, Invalid("refused"), 1, 0};
  size_t next = 0;
  TraceQueue queue([&](Batch /*batch*/, auto& /*cancel*/) { return answers.at(next++); },
                   {.batch = 1, .period = 1ms, .tries = 2});
  Push(queue, 5);
  AwaitSpans(queue, 5);
  EXPECT_EQ(next, answers.size());
  EXPECT_EQ(queue.exported_spans(), 2);
}

TEST(TracerTest, WithoutACollectorItWantsOnlySlowRequests) {
  EXPECT_FALSE(RequestTracer({}, nullptr).Wants(999ms));
  EXPECT_TRUE(RequestTracer({}, nullptr).Wants(1s));
  EXPECT_FALSE(RequestTracer({.slow = {}}, nullptr).Wants(1000h));
}

}  // namespace
}  // namespace rondo

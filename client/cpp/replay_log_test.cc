#include "client/cpp/replay_log.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "proto/translate.h"

namespace rondo {
namespace {

// Answers as a server does, and returns how many snapshots that took.
int RoundTrip(ReplayLog& log, v1::StreamRequest request) {
  log.Plan(request);
  std::map<SequenceId, int64_t> positions;
  for (int at = 0; at < request.chunks().ids_size(); ++at) {
    positions[request.chunks().ids(at)] = request.chunks().positions(at) + 1;
  }
  v1::StreamResponse response;
  for (const SequenceId id : request.exports()) {
    v1::SequenceSnapshot& added = *response.add_snapshots();
    added.set_id(id);
    added.mutable_snapshot()->set_position(positions[id]);
  }
  EXPECT_TRUE(log.Settle(request, 0, response));
  return request.exports_size();
}

v1::StreamRequest Opening(const std::vector<SequenceId>& ids) {
  v1::StreamRequest request;
  request.mutable_opens()->mutable_ids()->Assign(ids.begin(), ids.end());
  return request;
}

v1::StreamRequest OneStep(const std::vector<SequenceId>& ids, int64_t width) {
  v1::StreamRequest request;
  v1::Chunks& chunks = *request.mutable_chunks();
  chunks.mutable_ids()->Assign(ids.begin(), ids.end());
  chunks.mutable_lengths()->resize(chunks.ids_size(), 1);
  *chunks.mutable_x() = ToProto(Tensor::Zeros(DType::kF32, {std::ssize(ids), width}));
  return request;
}

TEST(ReplayLog, EachStepIsReplayedWithItsOwnWidth) {
  const std::map<SequenceId, std::vector<int64_t>> widths = {{1, {8, 4, 12, 12}}, {2, {4, 4, 8}}};
  ReplayLog log({});
  RoundTrip(log, Opening({1, 2}));
  for (const auto& [id, own] : widths) {
    for (const int64_t width : own) RoundTrip(log, OneStep({id}, width));
  }

  std::map<SequenceId, std::vector<int64_t>> replayed;
  for (const v1::StreamRequest& message : log.Restoration()) {
    const v1::Chunks& chunks = message.chunks();
    ASSERT_TRUE(ViewOf("x", chunks.x()));
    for (int at = 0; at < chunks.ids_size(); ++at) {
      std::vector<int64_t>& own = replayed[chunks.ids(at)];
      EXPECT_EQ(chunks.positions(at), std::ssize(own));
      own.insert(own.end(), chunks.lengths(at), chunks.x().shape(1));
    }
  }
  EXPECT_EQ(replayed, widths);
}

// Each step has one token id, and two rows of one float that is half of it.
v1::StreamRequest NamedSteps(SequenceId id, const std::vector<int64_t>& tokens) {
  std::vector<float> halves;
  for (const int64_t token : tokens) halves.insert(halves.end(), 2, static_cast<float>(token) / 2);
  v1::StreamRequest request;
  v1::Chunks& chunks = *request.mutable_chunks();
  chunks.add_ids(id);
  chunks.add_lengths(std::ssize(tokens));
  ToProto({{"token", Tensor::FromIntegers({std::ssize(tokens)}, tokens)},
           {"half", Tensor::FromFloats({std::ssize(halves), 1}, halves)}},
          *chunks.mutable_named()->mutable_inputs());
  return request;
}

TEST(ReplayLog, StepsByNameAreReplayedAsOneChunkOfEachTensor) {
  ReplayLog log({});
  RoundTrip(log, Opening({1}));
  RoundTrip(log, NamedSteps(1, {3, 4}));
  RoundTrip(log, NamedSteps(1, {5}));

  const std::vector<v1::StreamRequest> messages = log.Restoration();
  ASSERT_EQ(messages.size(), 1);
  const v1::Chunks& chunks = messages[0].chunks();
  EXPECT_THAT(chunks.lengths(), ::testing::ElementsAre(3));
  const v1::StreamRequest whole = NamedSteps(1, {3, 4, 5});
  for (const auto& [name, tensor] : whole.chunks().named().inputs()) {
    EXPECT_EQ(chunks.named().inputs().at(name).SerializeAsString(), tensor.SerializeAsString());
  }
}

TEST(ReplayLog, NothingBeforeAResetIsReplayed) {
  ReplayLog log({});
  RoundTrip(log, Opening({1}));
  RoundTrip(log, OneStep({1}, 4));
  v1::StreamRequest resetting = OneStep({1}, 4);
  resetting.add_resets(1);
  EXPECT_EQ(RoundTrip(log, resetting), 1);
  EXPECT_FALSE(log.Restoration().at(0).has_chunks());
}

TEST(ReplayLog, SnapshotsAreSpreadOutWhicheverLimitComesFirst) {
  std::vector<SequenceId> ids(1024);
  std::ranges::iota(ids, 0);
  // Each limit is met after 32 steps.
  for (const StreamOptions& options :
       {StreamOptions{.snapshot_steps = 32}, {.snapshot_bytes = 2048}}) {
    ReplayLog log(options);
    RoundTrip(log, Opening(ids));
    std::vector<int> snapshots(70);
    std::ranges::generate(snapshots, [&] { return RoundTrip(log, OneStep(ids, 16)); });
    EXPECT_THAT(snapshots, ::testing::Each(::testing::AllOf(::testing::Ge(16), ::testing::Le(48))));
  }
}

}  // namespace
}  // namespace rondo

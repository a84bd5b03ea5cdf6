#include "client/cpp/replay_log.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <ranges>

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
  EXPECT_TRUE(log.Settle(std::make_shared<v1::StreamRequest>(request), 0, response));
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

TEST(ReplayLog, RowsOfOneSampleBringSnapshotsByTheirBytes) {
  ReplayLog log({});
  RoundTrip(log, Opening({0}));
  v1::StreamRequest request = OneStep({0}, 1);
  request.mutable_chunks()->set_lengths(0, 512);
  *request.mutable_chunks()->mutable_x() = ToProto(Tensor::Zeros(DType::kI16, {512}));
  int snapshots = 0;
  for (int chunk = 0; chunk < 512; ++chunk) snapshots += RoundTrip(log, request);
  EXPECT_EQ(snapshots, 2);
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

TEST(ReplayLog, ASteadyStreamKeepsOnePeriodOfRequestsAndUsesTheirMemoryAgain) {
  constexpr int64_t kPeriod = 20, kWidth = 64, kMessageBytes = 128 * kWidth * sizeof(float);
  std::vector<SequenceId> ids(128);
  std::ranges::iota(ids, 0);
  ReplayLog log({.snapshot_steps = kPeriod});
  RoundTrip(log, Opening(ids));
  for (int step = 0; step < 3 * kPeriod; ++step) RoundTrip(log, OneStep(ids, kWidth));
  for (int step = 0; step < kPeriod; ++step) {
    RoundTrip(log, OneStep(ids, kWidth));
    const v1::StreamRequest spare = log.TakeSpare();
    EXPECT_EQ(spare.ByteSizeLong(), 0);
    EXPECT_GE(spare.chunks().x().data().capacity(), kMessageBytes);
    EXPECT_GE(log.request_bytes(), (kPeriod - 2) * kMessageBytes);
    EXPECT_LE(log.request_bytes(), kPeriod * 3 / 2 * kMessageBytes);
  }
}

TEST(ReplayLog, ARequestThatIsStillBeingWrittenIsNotUsedAgain) {
  ReplayLog log({});
  RoundTrip(log, Opening({0}));
  auto request = std::make_shared<v1::StreamRequest>(OneStep({0}, 4));
  log.Plan(*request);
  const std::string sent = request->SerializeAsString();
  v1::StreamResponse response;
  ASSERT_TRUE(log.Settle(request, 0, response));
  log.TakeSpare();
  EXPECT_EQ(request->SerializeAsString(), sent);
}

TEST(ReplayLog, ASlowSequenceHoldsNoLargeRequestsAndLosesNoStep) {
  constexpr int64_t kWidth = 256, kMessageBytes = 64 * kWidth * sizeof(float);
  ReplayLog log({.snapshot_bytes = 1 << 20});
  RoundTrip(log, Opening({0}));
  // Each message has one step of it, beside sequences that end there.
  std::vector<SequenceId> ids(64);
  std::ranges::iota(ids, 0);
  for (int step = 0; step < 100; ++step) {
    v1::StreamRequest request = OneStep(ids, kWidth);
    request.mutable_opens()->mutable_ids()->Assign(ids.begin() + 1, ids.end());
    request.mutable_closes()->Assign(ids.begin() + 1, ids.end());
    RoundTrip(log, request);
    EXPECT_LE(log.request_bytes(), 2 * kMessageBytes);
  }
  const std::vector<v1::StreamRequest> messages = log.Restoration();
  ASSERT_EQ(messages.size(), 1);
  EXPECT_THAT(messages[0].chunks().ids(), ::testing::ElementsAre(0));
  EXPECT_THAT(messages[0].chunks().lengths(), ::testing::ElementsAre(100));
}

// A sequence's state is all the bytes that it has had, and a step has `width` of them.
class Recorder {
 public:
  explicit Recorder(int64_t width) : width_(width) {}

  // The chunk of `failing` has an error.
  v1::StreamResponse Answer(const v1::StreamRequest& request, SequenceId failing = -1) {
    std::map<SequenceId, Code> errors;
    if (std::ranges::contains(request.chunks().ids(), failing) && states.contains(failing))
      errors[failing] = Code::kInvalidArgument;
    for (const SequenceId id : request.opens().ids()) {
      if (!states.try_emplace(id).second) errors[id] = Code::kAlreadyExists;
    }
    for (const v1::SequenceSnapshot& given : request.imports())
      states[given.id()] = given.snapshot().config();
    const auto is_sound = [&](SequenceId id) {
      if (!states.contains(id)) errors.emplace(id, Code::kNotFound);
      return !errors.contains(id);
    };
    const v1::Chunks& chunks = request.chunks();
    int64_t next = 0;
    for (const auto [id, at, length] :
         std::views::zip(chunks.ids(), chunks.positions(), chunks.lengths())) {
      const int64_t first = std::exchange(next, next + length * width_);
      if (is_sound(id) && std::ssize(states[id]) != at * width_)
        errors[id] = Code::kFailedPrecondition;
      if (is_sound(id)) states[id] += chunks.x().data().substr(first, length * width_);
    }
    v1::StreamResponse response;
    for (const SequenceId id : request.exports()) {
      if (!is_sound(id)) continue;
      v1::SequenceSnapshot& added = *response.add_snapshots();
      added.set_id(id);
      added.mutable_snapshot()->set_config(states[id]);
      added.mutable_snapshot()->set_position(std::ssize(states[id]) / width_);
    }
    for (const SequenceId id : request.closes()) {
      if (is_sound(id)) states.erase(id);
    }
    for (const auto [id, code] : errors) {
      v1::SequenceError& added = *response.add_errors();
      added.set_id(id);
      added.mutable_error()->set_code(std::to_underlying(code));
    }
    return response;
  }

  std::map<SequenceId, std::string> states;

 private:
  int64_t width_;
};

// Sequences with high ids seldom have a chunk.
void FillAtRandom(v1::StreamRequest& request, int64_t width, std::minstd_rand& random) {
  v1::Chunks& chunks = *request.mutable_chunks();
  v1::Tensor& x = *chunks.mutable_x();
  for (SequenceId id = 0; id < 12; ++id) {
    if (random() % 15 == 0) request.mutable_opens()->add_ids(id);
    if (random() % 60 == 0) request.add_closes(id);
    if (random() % (id < 9 ? 1 : 10) != 0) continue;
    chunks.add_ids(id);
    chunks.add_lengths(static_cast<int64_t>(random() % 3));
    x.mutable_data()->append(*chunks.lengths().rbegin() * width, static_cast<char>(random()));
  }
  x.add_shape(std::ssize(x.data()) / width);
  x.add_shape(width);
}

TEST(ReplayLog, ARestorationIsExactWhateverTheRequestsAndTheirErrors) {
  // Steps that are always copied, sometimes, and seldom.
  for (const int64_t width : {1, 100, 1000}) {
    std::minstd_rand random(width);
    ReplayLog log({.snapshot_steps = 16});
    Recorder server(width);
    std::deque<std::shared_ptr<v1::StreamRequest>> pending;
    size_t restored = 0;
    for (int turn = 0; turn < 1500; ++turn) {
      pending.push_back(std::make_shared<v1::StreamRequest>(log.TakeSpare()));
      FillAtRandom(*pending.back(), width, random);
      log.Plan(*pending.back());
      if (random() % 4 == 0) continue;
      for (; !pending.empty(); pending.pop_front()) {
        v1::StreamResponse response = server.Answer(*pending.front(), random() % 40);
        ASSERT_TRUE(log.Settle(std::move(pending.front()), 0, response));
      }
      if (random() % 30 != 0) continue;
      Recorder next(width);
      for (const v1::StreamRequest& message : log.Restoration())
        ASSERT_EQ(next.Answer(message).errors_size(), 0);
      ASSERT_TRUE(next.states == server.states) << "width " << width << ", turn " << turn;
      restored += next.states.size();
    }
    EXPECT_GT(restored, 100);
  }
}

}  // namespace
}  // namespace rondo

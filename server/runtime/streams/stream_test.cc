// A call's order, back-pressure and ends.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <thread>

#include "base/host_memory.h"
#include "server/model/testing.h"
#include "server/runtime/streams/testing.h"

namespace rondo::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;

class StreamTest : public StreamsTest {};

TEST_P(StreamTest, ChunksFromAnyCallShareABatchThatNoUnaryCallJoins) {
  if (version_->loaded.size() > 1) GTEST_SKIP() << "each device has batches of its own";
  const PaddedBatch unary(lstm_, {3, 9}, 9);
  std::array callers = {Caller(*streams_), Caller(*streams_), Caller(*streams_)};
  const std::array<Script::Chunk, 3> chunks = {{{0, 0, 1}, {1, 0, 7}, {2, 0, 32}}};
  Hold(*version_);
  for (const SequenceId id : {0, 1, 2})
    callers[id].Send(script_.Feed({chunks[id]}, {.opens = {id}}));
  auto outcome = Submit(*version_, unary.MakeCall(Pass::kForward));
  Release();
  for (const SequenceId id : {0, 1, 2}) {
    const Answer answer = callers[id].Receive();
    EXPECT_EQ(script_.Misses(answer, {chunks[id]}), "");
    // On a GPU, a short chunk does not wait for the longer ones.
    EXPECT_EQ(answer.batch_size, !on_gpu() ? 3 : id == 0 ? 1 : 2);
  }
  EXPECT_EQ(unary.Misses(ValueOf(outcome.get()).tensors), "");
}

class QueuedChunksTest : public StreamsTest {
 protected:
  using Chunks = std::vector<Script::Chunk>;

  // The first begins at once, and the others wait for it.
  std::vector<Answer> AskAtOnce(Caller& caller, const std::vector<Draft>& drafts) {
    Hold(*version_);
    for (const Draft& draft : drafts) caller.Send(draft);
    Release();
    std::vector<Answer> answers(drafts.size());
    for (Answer& answer : answers) answer = caller.Receive();
    return answers;
  }

  // A letter for each, which is the same where they shared a batch.
  static std::string Batches(std::span<const Answer> answers) {
    std::string letters = "a";
    for (size_t at = 1; at < answers.size(); ++at)
      letters += static_cast<char>(letters.back() + (answers[at].batch != answers[at - 1].batch));
    return letters;
  }
};

TEST_P(QueuedChunksTest, TheyShareAJobUpToAnExport) {
  const std::vector<Chunks> chunks = {{{0, 0, 1}, {1, 0, 2}},   {{0, 1, 9}, {1, 2, 0}},
                                      {{0, 10, 30}, {1, 2, 1}}, {{0, 40, 0}, {1, 3, 7}},
                                      {{0, 40, 0}, {1, 10, 5}}, {{0, 40, 0}, {1, 15, 25}}};
  std::vector<Draft> drafts(chunks.size());
  drafts[0].opens = drafts[5].closes = {0, 1};
  drafts[3].exports = {0};
  drafts[5].exports = {1};
  for (size_t at = 0; at < chunks.size(); ++at) drafts[at] = script_.Feed(chunks[at], drafts[at]);
  Caller caller(*streams_);
  const std::vector<Answer> answers = AskAtOnce(caller, drafts);
  for (size_t at = 0; at < chunks.size(); ++at)
    EXPECT_EQ(answers[at].Complaints() + script_.Misses(answers[at], chunks[at]), "");
  EXPECT_EQ(Batches(answers), "abbbcc");
  EXPECT_EQ(script_.MissesLastState(answers[3].snapshots.at(0), 0), "");
  EXPECT_EQ(script_.MissesLastState(answers[5].snapshots.at(1), 1), "");
  EXPECT_EQ(UsedSlots(), 0);
}

TEST_P(QueuedChunksTest, OneWithAnErrorOrOfAnotherKindRunsAlone) {
  std::vector<Draft> drafts;
  for (const int64_t at : {0, 1, 2, 3, 3, 4, 5, 9, 6, 7})
    drafts.push_back(script_.Feed({{0, at, 1}}));
  drafts[0].opens = {0};
  drafts[3].x = Tensor::Zeros(DType::kF32, {1, 6});
  drafts[5].x =
      Tensor::FromFloats({1, 5}, drafts[5].x.value_or(Tensor()).view().ToFloats(), DType::kF64);
  Caller caller(*streams_);
  const std::vector<Answer> answers = AskAtOnce(caller, drafts);
  EXPECT_EQ(Batches(answers), "abbcdefghh");
  EXPECT_THAT(answers[3].Complaints(), HasSubstr("x has shape [1, 6]"));
  EXPECT_THAT(answers[7].Complaints(), HasSubstr("is a gap"));
  EXPECT_EQ(script_.Misses(answers[9], {{0, 7, 1}}), "");
}

TEST_P(QueuedChunksTest, ALastStepHeadStillGivesARowForEach) {
  BareStack stack = lstm_.stack();
  stack.after = {LastStep{}};
  version_ = &Serve(ModelOf(std::move(stack)));
  Caller caller(*streams_);
  const std::vector<Answer> answers =
      AskAtOnce(caller, {script_.Feed({{0, 0, 3}}, {.opens = {0}}), script_.Feed({{0, 3, 3}}),
                         script_.Feed({{0, 6, 3}})});
  for (const int64_t at : {0, 1, 2})
    EXPECT_EQ(script_.Misses(answers[at], {{0, 3 * at + 2, 1}}), "");
}

TEST_P(QueuedChunksTest, TheyRunOneByOneWhereTheirJobFindsNoMemory) {
  constexpr int64_t kRows = 7, kLength = 100, kMessages = 11;
  const Model& model =
      *(version_ = &Serve(RandomModel({{Cell::kGru, DType::kF32, 30, 4}, 1, 1})))->model;
  const Script script(model, {kLength * kMessages});
  std::vector<Chunks> chunks(kMessages);
  std::vector<Draft> drafts(kMessages);
  for (int64_t at = 0; at < kMessages; ++at) {
    for (SequenceId id = 0; id < kRows; ++id) chunks[at].push_back({0, at * kLength, kLength, id});
    drafts[at] = script.Feed(chunks[at]);
  }
  drafts[0].opens = drafts[0].chunks;
  Caller caller(*streams_);
  // Only requests of less than a megabyte find room.
  HostMemory::SetLimit(8 * ResidentBytes() + (int64_t{8} << 30));
  const Reservation most = Reservation::Force(HostMemory::Room() + HostMemory::limit() / 16);
  const std::vector<Answer> answers = AskAtOnce(caller, drafts);
  EXPECT_TRUE(HostMemory::TakeShortage());
  HostMemory::SetLimit(INT64_MAX);
  for (int64_t at = 0; at < kMessages; ++at)
    EXPECT_EQ(answers[at].Complaints() + script.Misses(answers[at], chunks[at]), "");
  EXPECT_EQ(Batches(answers), "abcdefghijk");
}

TEST_P(StreamTest, ACallerThatDoesNotReadIsNotReadEither) {
  Caller caller(*streams_);
  size_t sent = 0;
  for (; caller.may_send(); ++sent) caller.Send({.opens = {0}, .closes = {0}});
  EXPECT_EQ(sent, Stream::kWindowMessages);
  caller.Receive();
  EXPECT_TRUE(caller.may_send());
}

TEST_P(StreamTest, LargeMessagesFillTheWindowSooner) {
  Caller caller(*streams_);
  Draft large{.chunks = {0}, .positions = {0}, .lengths = {Stream::kWindowBytes / 40}};
  large.x = Tensor::Zeros(DType::kF32, {large.lengths[0], 5});
  int sent = 0;
  for (; caller.may_send(); ++sent) caller.Send(large);
  EXPECT_EQ(sent, 2);
}

TEST_P(StreamTest, AbandonedCallsGiveBackTheirSlotsAndTheirJobs) {
  for (SequenceId round = 0; round < kSlots; ++round) {
    Caller caller(*streams_);
    ASSERT_EQ(caller.Ask({.opens = {0, 1, 2, 3}}).Complaints(), "");
    for (const int64_t at : {0, 20}) caller.Send(script_.Feed({{0, at, 20}}));
  }
  EXPECT_EQ(UsedSlots(), 0);
  EXPECT_EQ(streams_->size(), 0);
  for (const Device* device : runtime_->devices()) EXPECT_EQ(device->jobs(), 0);
}

TEST_P(StreamTest, TheEndOfInputStillAnswersEveryMessage) {
  Caller caller(*streams_);
  Hold(*version_);
  caller.Send(script_.Feed({{0, 0, 2}}, {.opens = {0}}));
  caller.Send(script_.Feed({{0, 2, 2}}));
  caller.stream().EndInput();
  Release();
  for (const int64_t at : {0, 2}) EXPECT_EQ(script_.Misses(caller.Receive(), {{0, at, 2}}), "");
  EXPECT_TRUE(caller.Ending());
  EXPECT_EQ(UsedSlots(), 0);
}

TEST_P(StreamTest, AHandoverAnswersWhatHasBegunAndSendsEverySnapshot) {
  Caller caller(*streams_);
  caller.Ask({.opens = {0, 1}});
  Hold(*version_);
  caller.Send(script_.Feed({{0, 0, 40}}));
  caller.Send({.closes = {0}});  // Waits for the chunk, and so never begins.
  streams_->HandOver();
  Release();
  EXPECT_EQ(script_.Misses(caller.Receive(), {{0, 0, 40}}), "");
  const Answer last = caller.Receive();
  EXPECT_TRUE(last.handover);
  ASSERT_THAT(last.snapshots, ElementsAre(Key(0), Key(1)));
  EXPECT_EQ(script_.MissesLastState(last.snapshots.at(0), 0), "");
  EXPECT_EQ(caller.Ending().error().code, Code::kUnavailable);
  EXPECT_EQ(Caller(*streams_).Ending().error().code, Code::kUnavailable);
}

TEST_P(StreamTest, ABidirectionalOrUnknownModelEndsTheCallByName) {
  Serve(RandomModel({{Cell::kGru, DType::kF32, 5, 12}, 1, 2}));
  for (const auto& [model, cause] : {std::pair("random", "is bidirectional"),
                                     {"other", R"(no model "other")"},
                                     {"", "the model's name"}}) {
    Caller caller(*streams_);
    caller.Send({.model = model, .opens = {0}});
    EXPECT_THAT(caller.Ending().error().message, HasSubstr(cause));
  }
}

TEST_P(StreamTest, ManyCallsKeepTheirAnswersWhileTheModelIsLoadedAgainAndAgain) {
  std::vector<std::jthread> threads;
  threads.emplace_back([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      Serve(lstm_);
      streams_->ExpireIdle();
    }
  });
  for (SequenceId id = 0; id < 6; ++id) {
    threads.emplace_back([&, row = id % 3] {
      for (int round = 0; round < 20; ++round) {
        Caller caller(*streams_);
        caller.Ask({.opens = {row}});
        for (int64_t at = 0; at < 40; at += 8) ASSERT_EQ(script_.Play(caller, {{row, at, 8}}), "");
      }
    });
  }
  while (!threads.empty()) threads.pop_back();
  EXPECT_EQ(UsedSlots(), 0);
}

// The test answers for the folder of models.
class MissingVersionTest : public StreamsTest {
 protected:
  // Of sequence 0 after five steps, whose version then goes.
  Saved SaveAndReplace() {
    Saved saved = Caller(*streams_)
                      .Ask(script_.Feed({{0, 0, 5}}, {.opens = {0}, .exports = {0}}))
                      .snapshots.at(0);
    Serve(Lstm(2));
    while (!runtime_->Retired().empty()) std::this_thread::yield();
    const auto load = [this](VersionRequest request) { requests_.push_back(std::move(request)); };
    streams_ = std::make_unique<Streams>(*runtime_, StreamOptions{.load_version = load});
    return saved;
  }

  std::vector<VersionRequest> requests_;
};

TEST_P(MissingVersionTest, OnlyItsOwnCallWaitsWhileItLoads) {
  const Saved saved = SaveAndReplace();
  Caller caller(*streams_);
  caller.Send({.imports = {{0, saved}, {1, saved}}});
  caller.Send(script_.Feed({{0, 5, 5}}));
  EXPECT_EQ(Caller(*streams_).Ask({.opens = {0}}).Complaints(), "");
  ASSERT_EQ(requests_.size(), 1);
  EXPECT_EQ(requests_[0].hash, lstm_.identity.hash);
  requests_[0].done(runtime_->Place(lstm_));
  EXPECT_EQ(caller.Receive().Complaints(), "");
  EXPECT_EQ(script_.Misses(caller.Receive(), {{0, 5, 5}}), "");
}

TEST_P(MissingVersionTest, ACallEndsWithoutWaitingForIt) {
  const Saved saved = SaveAndReplace();
  Caller(*streams_).Send({.imports = {{0, saved}}});
  EXPECT_TRUE(requests_.at(0).abandoned());
  Caller caller(*streams_);
  caller.Ask({.opens = {1}});
  caller.Send({.imports = {{0, saved}}});
  streams_->HandOver();
  requests_.at(1).done(runtime_->Place(lstm_));
  EXPECT_THAT(caller.Receive().snapshots, ElementsAre(Key(1)));
  EXPECT_EQ(caller.Ending().error().code, Code::kUnavailable);
}

INSTANTIATE_TEST_SUITE_P(, MissingVersionTest, DeviceLists(), DeviceListName);
INSTANTIATE_TEST_SUITE_P(, QueuedChunksTest, DeviceLists(), DeviceListName);
INSTANTIATE_TEST_SUITE_P(, StreamTest, DeviceLists(), DeviceListName);

}  // namespace
}  // namespace rondo::testing

#include "client/cpp/stream.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <mutex>
#include <random>

#include "client/cpp/client.h"
#include "client/cpp/fake_server.h"

namespace rondo {
namespace {

using ::testing::HasSubstr;
using Fault = FakeServer::Fault;
using Tokens = std::vector<int64_t>;

Tensor TensorOf(const Tokens& tokens, DType type = DType::kI64) {
  Tensor tensor{type, {std::ssize(tokens)}};
  for (const int64_t& token : tokens) {
    tensor.bytes.append(reinterpret_cast<const char*>(&token), SizeOf(type));
  }
  return tensor;
}

class ClientStreamTest : public ::testing::Test {
 protected:
  ClientStreamTest() {
    server_.fault = [this] { return next_fault_.exchange(Fault::kNone); };
  }

  // The last output.
  static Result<int64_t> Feed(Stream& stream, SequenceId id, const Tokens& tokens) {
    return stream.Feed(id, TensorOf(tokens).view()).transform([](const Tensor& y) {
      return y.view().ToIntegers().back();
    });
  }

  std::atomic<Fault> next_fault_ = Fault::kNone;
  FakeServer server_;
  const Client client_{server_.address};
};

// The bytes that a snapshot has besides its state, and how many snapshots a reply holds.
class ClientStreamSizesTest : public ClientStreamTest,
                              public ::testing::WithParamInterface<std::pair<int, int>> {};

INSTANTIATE_TEST_SUITE_P(Snapshots, ClientStreamSizesTest,
                         ::testing::Values(std::pair(0, 100), std::pair(0, 1),
                                           std::pair(140'000, 2)));

TEST_P(ClientStreamSizesTest, EachOutputComesOnceAndInOrderWhereverCallsBreak) {
  server_.snapshot_padding = GetParam().first;
  server_.most_exports = GetParam().second;
  std::mutex mutex;
  std::mt19937 faults(1), random(2);
  server_.fault = [&] {
    const std::scoped_lock lock(mutex);
    const uint32_t draw = faults() % 40;
    return draw < 3 ? static_cast<Fault>(draw) : Fault::kNone;
  };
  Stream stream = client_.OpenStream("", {.snapshot_steps = 11});
  std::map<SequenceId, int64_t> states;
  int answered = 0;
  for (int turn = 0; turn < 2000; ++turn) {
    StreamRequest request;
    if (const SequenceId id = random() % 12; !states.contains(id)) {
      const bool forks = !states.empty() && random() % 2 == 0;
      if (forks) request.forks = {{id, states.begin()->first}};
      if (!forks) request.opens = {id};
      states[id] = forks ? states.begin()->second : 0;
    }
    Tokens x, want;
    for (auto& [id, state] : states) {
      if (random() % 2 == 0) continue;
      request.chunks.push_back({id, static_cast<int64_t>(random() % 4)});
      for (int64_t step = 0; step < request.chunks.back().length; ++step) {
        want.push_back(state = FakeServer::Step(state, x.emplace_back(random() % 1000)));
      }
    }
    if (const SequenceId id = random() % 40; states.erase(id) > 0) request.closes = {id};
    const Tensor tensor = TensorOf(x, random() % 5 == 0 ? DType::kI32 : DType::kI64);
    request.x = tensor.view();
    stream.Send(request, [&, turn, want](Result<StreamReply> reply) {
      EXPECT_EQ(answered++, turn);
      ASSERT_TRUE(reply) << reply.error().message;
      EXPECT_TRUE(reply->errors.empty() && reply->snapshots.empty());
      EXPECT_EQ(reply->y.value_or(Tensor()).view().ToIntegers(), want);
    });
    if (random() % 20 == 0) stream.Wait();
  }
  stream.Wait();
  EXPECT_EQ(answered, 2000);
  EXPECT_GT(stream.resumptions(), 20);
}

TEST_F(ClientStreamTest, SnapshotsBoundWhatIsReplayedAndAHandoverLeavesNothingToReplay) {
  for (const StreamOptions& options :
       {StreamOptions{.snapshot_steps = 10}, {.snapshot_bytes = 80}}) {
    Stream stream = client_.OpenStream("", options);
    ASSERT_TRUE(stream.Open(0));
    for (int step = 0; step < 107; ++step) ASSERT_TRUE(Feed(stream, 0, {step}));
    for (const auto& [fault, replayed] : {std::pair(Fault::kLoseReply, 7), {Fault::kHandOver, 0}}) {
      server_.steps = 0;
      next_fault_ = fault;
      EXPECT_EQ(stream.Export(0)->position(), 107);
      EXPECT_EQ(server_.steps, replayed);
    }
  }
}

TEST_F(ClientStreamTest, ALargerSnapshotWaitsForMoreInput) {
  server_.snapshot_padding = 1 << 20;
  Stream stream = client_.OpenStream("", {.snapshot_bytes = 80});
  ASSERT_TRUE(stream.Open(0));
  for (int step = 0; step < 100; ++step) ASSERT_TRUE(Feed(stream, 0, {step}));
  EXPECT_EQ(server_.snapshots, 1 + 2);
}

TEST_F(ClientStreamTest, AReplayIsCutUntilTheServerTakesIt) {
  server_.most_steps = 3;
  Stream stream = client_.OpenStream("");
  ASSERT_TRUE(stream.Open(0));
  int64_t state = 0;
  for (int step = 0; step < 20; ++step) {
    if (step == 19) next_fault_ = Fault::kLoseReply;
    state = FakeServer::Step(state, step);
    EXPECT_EQ(Feed(stream, 0, {step}).value(), state);
  }
  EXPECT_EQ(stream.resumptions(), 1);
}

TEST_F(ClientStreamTest, AChunkThatFailsFailsThoseBehindItAndCanBeSentAgain) {
  Stream stream = client_.OpenStream("");
  ASSERT_TRUE(stream.Open(0));
  Result<StreamReply> bad, behind;
  // A callback holds back the replies, so that both are planned before either is answered.
  stream.Send({}, [&](auto) {
    stream.Send({.chunks = {{0, 1}}, .x = TensorOf({-1}).view()}, [&](auto got) { bad = got; });
    stream.Send({.chunks = {{0, 1}}, .x = TensorOf({5}).view()}, [&](auto got) { behind = got; });
  });
  stream.Wait();
  EXPECT_EQ(bad->errors.at(0).code, Code::kInvalidArgument);
  EXPECT_EQ(behind->errors.at(0).code, Code::kFailedPrecondition);
  EXPECT_EQ(Feed(stream, 0, {1, 5}).value(), 36);
}

TEST_F(ClientStreamTest, ARequestPastTheServersLimitFailsAloneAndLosesNoSequence) {
  Stream stream = client_.OpenStream("");
  ASSERT_TRUE(stream.Open(0) && Feed(stream, 0, {1}));
  EXPECT_THAT(Feed(stream, 0, Tokens(FakeServer::kMaxMessageBytes / 8)).error().message,
              HasSubstr("--max-message-bytes"));
  EXPECT_EQ(Feed(stream, 0, {5}).value(), 36);
}

TEST_F(ClientStreamTest, SequencesOutlastAResumptionThatRunsOutOfTime) {
  Stream stream = client_.OpenStream("", {.resume_timeout = std::chrono::milliseconds(50)});
  ASSERT_TRUE(stream.Open(0) && Feed(stream, 0, {1}));
  server_.import_error = Code::kResourceExhausted;
  next_fault_ = Fault::kLoseReply;
  EXPECT_FALSE(Feed(stream, 0, {5}));  // Its time may be up before it has tried to resume.
  EXPECT_EQ(Feed(stream, 0, {5}).error().code, Code::kResourceExhausted);
  server_.import_error = std::nullopt;
  EXPECT_EQ(Feed(stream, 0, {5}).value(), 36);
}

TEST_F(ClientStreamTest, ASequenceThatNoServerTakesIsGivenUpAndTheStreamGoesOn) {
  Stream stream = client_.OpenStream("");
  ASSERT_TRUE(stream.Open(0));
  server_.import_error = Code::kFailedPrecondition;
  next_fault_ = Fault::kLoseReply;
  EXPECT_THAT(Feed(stream, 0, {5}).error().message, HasSubstr("sequence 0 could not resume"));
  ASSERT_TRUE(stream.Open(0));
  EXPECT_EQ(Feed(stream, 0, {5}).value(), 5);
}

TEST_F(ClientStreamTest, ASnapshotMovesToAnotherStreamAndAForkLeavesItsParentAlone) {
  Stream first = client_.OpenStream(""), second = client_.OpenStream("");
  ASSERT_TRUE(first.Open(0) && Feed(first, 0, {1}) && second.Import(3, first.Export(0).value()));
  ASSERT_TRUE(second.Fork(4, 3));
  EXPECT_EQ(Feed(second, 4, {2}).value(), 33);
  EXPECT_EQ(Feed(second, 3, {5}).value(), 36);
  ASSERT_TRUE(second.Close(3));
  EXPECT_EQ(Feed(second, 3, {5}).error().code, Code::kNotFound);
}

TEST_F(ClientStreamTest, CancellingFailsWhatWaitsAndWhatFollows) {
  server_.fault = [] { return Fault::kHandOver; };
  Stream stream = client_.OpenStream("");
  Result<StreamReply> waiting;
  stream.Send({.opens = {0}}, [&](auto got) { waiting = got; });
  stream.Cancel();
  EXPECT_EQ(stream.Open(1).error().code, Code::kCancelled);
  EXPECT_EQ(waiting.error().code, Code::kCancelled);
}

TEST_F(ClientStreamTest, ATailComesOnceThoughTheCallBreaksAtTheClose) {
  server_.is_pipeline = true;
  Stream stream = client_.OpenStream("", {.snapshot_steps = 1});
  for (const Fault fault : {Fault::kNone, Fault::kLoseReply, Fault::kHandOver}) {
    ASSERT_TRUE(stream.Open(1, 8000));
    ASSERT_TRUE(stream.Feed(1, NamedViews{{"audio", TensorOf({5, 6}).view()}}));
    next_fault_ = fault;
    EXPECT_EQ(stream.Finish(1, DType::kI64).value().at("all").view().ToIntegers(),
              Tokens{-FakeServer::Step(5, 6)});
    EXPECT_EQ(stream.Export(1).error().code, Code::kNotFound);
  }
  EXPECT_EQ(stream.resumptions(), 2);
}

TEST_F(ClientStreamTest, SeveralOutputsAreNotLostInSilence) {
  server_.is_pipeline = true;
  Stream stream = client_.OpenStream("");
  ASSERT_TRUE(stream.Open(1));
  EXPECT_THAT(Feed(stream, 1, {5}).error().message, HasSubstr("feed it by name"));
}

}  // namespace
}  // namespace rondo

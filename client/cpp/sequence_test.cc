#include "client/cpp/sequence.h"

#include <gtest/gtest.h>

#include <future>
#include <latch>
#include <ranges>
#include <thread>

#include "client/cpp/client.h"
#include "client/cpp/fake_server.h"
#include "client/cpp/sequence_batch.h"

namespace rondo {
namespace {

using Fault = FakeServer::Fault;
using Tokens = std::vector<int64_t>;

Tensor TensorOf(const Tokens& tokens) { return Tensor::FromIntegers({std::ssize(tokens)}, tokens); }

Tokens Outputs(Tokens tokens, int64_t& state) {
  for (int64_t& token : tokens) token = state = FakeServer::Step(state, token);
  return tokens;
}

class ClientSequenceTest : public ::testing::Test {
 protected:
  ClientSequenceTest() {
    server_.fault = [this] {
      const int count = ++messages_;
      held_.wait(true);
      if (break_every_ == 0 || count % break_every_ != 0) return Fault::kNone;
      return count % 2 == 0 ? Fault::kLoseReply : Fault::kHandOver;
    };
  }

  Sequence Open(const SequenceOptions& options = {}) {
    return client_.OpenSequence("model", options).value();
  }

  // Each chunk goes to a new sequence, and all are pending together.
  std::vector<Result<Tensor>> FeedTogether(const std::vector<Tensor>& chunks) {
    Sequence first = Open();
    std::vector<Sequence> sequences;
    while (sequences.size() < chunks.size()) sequences.push_back(Open());
    std::vector<Result<Tensor>> results(chunks.size());
    std::latch left(std::ssize(chunks));
    messages_ = 0;
    held_ = true;
    first.Feed(TensorOf({1}).view(), {}, [](const Result<Tensor>& y) { EXPECT_TRUE(y); });
    for (size_t index = 0; index < chunks.size(); ++index) {
      sequences[index].Feed(chunks[index].view(), {}, [&, index](Result<Tensor> y) {
        results[index] = std::move(y);
        left.count_down();
      });
    }
    held_ = false;
    held_.notify_all();
    left.wait();
    feed_messages_ = messages_;
    sequences.clear();
    return results;
  }

  static void ExpectOutputs(const Result<Tensor>& y, const Tensor& x) {
    ASSERT_TRUE(y) << y.error().message;
    int64_t state = 0;
    EXPECT_EQ(y->view().ToIntegers(), Outputs(x.view().ToIntegers(), state));
  }

  std::atomic<int> messages_ = 0, break_every_ = 0;
  std::atomic<bool> held_ = false;
  int feed_messages_ = 0;
  FakeServer server_;
  const Client client_{server_.address};
};

TEST_F(ClientSequenceTest, FeedsThatArePendingTogetherShareAMessage) {
  std::vector<Tensor> chunks;
  chunks.reserve(50);
  for (int64_t index = 0; index < 50; ++index)
    chunks.push_back(TensorOf(Tokens(1 + index % 4, index)));
  const std::vector<Result<Tensor>> results = FeedTogether(chunks);
  EXPECT_LE(feed_messages_, 2);  // The first feed may have had its own.
  for (size_t index = 0; index < chunks.size(); ++index)
    ExpectOutputs(results[index], chunks[index]);
}

TEST_F(ClientSequenceTest, AMessageNamesTheTracesOfItsOwnCallers) {
  using Parents = std::vector<std::string>;
  const auto parent = [](int span, int sampled) {
    return Format("00-{:032}-{:016}-0{}", 1, span, sampled);
  };
  std::vector<Parents> sent;
  server_.watch = [&](const v1::StreamRequest& request) {
    if (request.has_chunks())
      sent.emplace_back(request.traceparents().begin(), request.traceparents().end());
  };
  const Parents callers{parent(1, 0), parent(2, 1), parent(3, 0),
                        parent(4, 1), parent(2, 1), parent(5, 1) + "\n"};
  std::vector<Sequence> sequences;
  while (sequences.size() < callers.size()) sequences.push_back(Open());
  std::latch left(std::ssize(callers));
  messages_ = 0;
  held_ = true;
  for (auto [sequence, caller] : std::views::zip(sequences, callers)) {
    const TraceScope scope(caller);
    sequence.Feed(TensorOf({1}).view(), {}, [&](const Result<Tensor>&) { left.count_down(); });
    while (messages_ == 0) std::this_thread::yield();  // The first goes alone.
  }
  held_ = false;
  held_.notify_all();
  left.wait();
  ASSERT_TRUE(sequences[0].Feed(TensorOf({1}).view()));
  EXPECT_EQ(sent, (std::vector<Parents>{{callers[0]}, {callers[1], callers[3]}, {}}));
}

TEST_F(ClientSequenceTest, BadChunksFailAloneAndMessagesShrinkToTheLimits) {
  server_.most_steps = 10;
  std::vector<Tensor> chunks;
  chunks.reserve(30);
  for (int64_t index = 0; index < 30; ++index) chunks.push_back(TensorOf({index, 7}));
  chunks[3] = TensorOf({5, -1});
  chunks[9].bytes.pop_back();
  chunks[14] = TensorOf(Tokens(11, 1));
  chunks[20] = TensorOf(Tokens(FakeServer::kMaxMessageBytes / 4, 1));
  const std::map<size_t, Code> bad = {{3, Code::kInvalidArgument},
                                      {9, Code::kInvalidArgument},
                                      {14, Code::kResourceExhausted},
                                      {20, Code::kResourceExhausted}};
  const std::vector<Result<Tensor>> results = FeedTogether(chunks);
  for (size_t index = 0; index < chunks.size(); ++index) {
    if (bad.contains(index)) {
      ASSERT_FALSE(results[index]);
      EXPECT_EQ(results[index].error().code, bad.at(index));
    } else {
      ExpectOutputs(results[index], chunks[index]);
    }
  }
}

TEST_F(ClientSequenceTest, ThreadsLoseNothingWhereverCallsBreak) {
  break_every_ = 61;
  std::vector<std::jthread> threads;
  threads.reserve(16);
  for (int64_t caller = 0; caller < 16; ++caller) {
    threads.emplace_back([&, caller] {
      Sequence sequence = Open({.stream = {.snapshot_steps = 16}});
      int64_t state = 0;
      for (int64_t step = 0; step < 100; ++step) {
        const Tokens tokens((caller + step) % 4, caller * step);
        const Result<Tensor> y = sequence.Feed(TensorOf(tokens).view());
        ASSERT_TRUE(y) << y.error().message;
        ASSERT_EQ(y->view().ToIntegers(), Outputs(tokens, state));
      }
    });
  }
}

TEST_F(ClientSequenceTest, FeedsKeepTheirOrderAndCloseWaitsForThem) {
  Sequence sequence = Open();
  Tokens tokens, got;
  for (int64_t token = 0; token < 300; ++token) {
    tokens.push_back(token);
    sequence.Feed(TensorOf({token}).view(), {},
                  [&](const Result<Tensor>& y) { got.push_back(y.value().view().IntegerAt(0)); });
  }
  const v1::Snapshot snapshot = sequence.Export().value();
  sequence.Close();
  int64_t state = 0;
  EXPECT_EQ(got, Outputs(tokens, state));
  const Tensor x = TensorOf({4});
  EXPECT_EQ(sequence.Feed(x.view()).error().message, "the sequence is closed");
  sequence = Open({.snapshot = snapshot});
  EXPECT_EQ(sequence.Feed(x.view()).value().view().ToIntegers(), Outputs({4}, state));
}

TEST_F(ClientSequenceTest, ACallbackMayOwnItsSequence) {
  Sequence other = Open();
  const Tensor x = TensorOf({4});
  auto owned = std::make_unique<Sequence>(Open());
  Sequence& sequence = *owned;
  std::promise<Result<Tensor>> promise;
  std::future<Result<Tensor>> y = promise.get_future();
  sequence.Feed(
      x.view(), {},
      [owned = std::move(owned), promise = std::move(promise)](Result<Tensor> got) mutable {
        owned.reset();
        promise.set_value(std::move(got));
      });
  ExpectOutputs(y.get(), x);
  ExpectOutputs(other.Feed(x.view()), x);
}

// A request for each shape, of sequences 0, 1 and so on.
std::vector<SequenceRequest> NamedFeeds(const std::vector<Shape>& shapes) {
  std::vector<SequenceRequest> requests;
  for (const Shape& shape : shapes) {
    const Tensor given = Tensor::FromIntegers(shape, Tokens(Elements(shape), std::ssize(requests)));
    requests.push_back({.record = std::make_shared<SequenceRecord>(requests.size()),
                        .action = SequenceRequest::Action::kFeed});
    EXPECT_TRUE(requests.back().SetNamed({{"in", given.view()}}, 1));
  }
  return requests;
}

TEST(SequenceBatchTest, OnlyEqualShapesOfOneVersionAreJoined) {
  std::vector<SequenceRequest> requests = NamedFeeds({{2, 1}, {1, 2}, {2, 1}, {2, 1}});
  requests[2].record->version = "newer";
  const std::vector<SequenceBatch> batches = SequenceBatch::Make(std::move(requests), 1 << 20);
  ASSERT_EQ(batches.size(), 3);
  NamedTensors joined;
  const TensorView in = batches[0].Message(joined).inputs.value_or(NamedViews()).at("in");
  EXPECT_EQ(in.shape, (Shape{4, 1}));
  EXPECT_EQ(in.ToIntegers(), (Tokens{0, 0, 3, 3}));
}

TEST(SequenceBatchTest, EachCallerGetsTheRowsOfItsStepOrItsFrames) {
  const SequenceBatch batch{NamedFeeds({{1}, {1}, {1}})};
  const auto split = [&](std::vector<int64_t> frames) {
    std::vector<Tokens> rows;
    for (const Result<SequenceReply>& own : batch.Split(StreamReply{
             .outputs = {{"out", TensorOf({1, 2, 3, 4, 5, 6})}}, .frames = std::move(frames)})) {
      rows.push_back(own.value().outputs.at("out").view().ToIntegers());
    }
    return rows;
  };
  EXPECT_EQ(split({}), (std::vector<Tokens>{{1, 2}, {3, 4}, {5, 6}}));
  EXPECT_EQ(split({1, 0, 2}), (std::vector<Tokens>{{1, 2}, {}, {3, 4, 5, 6}}));
}

TEST_F(ClientSequenceTest, EachCallerGetsItsOwnRowsAndItsTailOnceWhereverCallsBreak) {
  server_.is_pipeline = true;
  break_every_ = 7;
  std::vector<std::jthread> callers;
  callers.reserve(8);
  for (int64_t caller = 0; caller < 8; ++caller) {
    callers.emplace_back([&, caller] {
      // A snapshot is due with every chunk, or with none.
      Sequence sequence = Open({.stream = {.snapshot_steps = caller % 2 == 0 ? 1 : 1000}});
      int64_t state = 0;
      for (int64_t turn = 0; turn <= caller / 2; ++turn) {
        const Tokens tokens = {caller, turn, 3};
        const Tensor audio = TensorOf(tokens);
        Tokens want = Outputs(tokens, state);
        const NamedTensors got = sequence.Feed(NamedViews{{"audio", audio.view()}}).value();
        EXPECT_EQ(got.at("all").view().ToIntegers(), want);
        std::erase_if(want, [](int64_t own) { return own % 2 != 0; });
        EXPECT_EQ(got.at("even").view().ToIntegers(), want);
      }
      EXPECT_EQ(sequence.Finish().value().at("all").view().ToIntegers(), Tokens{-state});
      EXPECT_EQ(sequence.Finish().error().code, Code::kFailedPrecondition);
    });
  }
}

TEST_F(ClientSequenceTest, TheTailHasTheTypeOfTheLastChunkThoughThatHasNoReplyYet) {
  server_.is_pipeline = true;
  Sequence sequence = Open();
  std::promise<Result<NamedTensors>> tail;
  held_ = true;
  const Tensor audio = Tensor::Zeros(DType::kI32, {2});
  sequence.Feed(NamedViews{{"audio", audio.view()}}, {},
                [](const Result<NamedTensors>& own) { EXPECT_TRUE(own); });
  sequence.Finish([&](Result<NamedTensors> own) { tail.set_value(std::move(own)); });
  held_ = false;
  held_.notify_all();
  EXPECT_TRUE(tail.get_future().get());
  EXPECT_EQ(server_.audio_type, v1::DATA_TYPE_I32);
  sequence.Close();
}

TEST_F(ClientSequenceTest, AnyOtherModelFinishesWithNoTail) {
  Sequence sequence = Open();
  EXPECT_TRUE(sequence.Finish().value().empty());
  EXPECT_FALSE(sequence.Feed(TensorOf({1}).view()));
}

}  // namespace
}  // namespace rondo

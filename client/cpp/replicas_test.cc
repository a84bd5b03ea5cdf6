// Tapes and trainers, each of which lives in one replica.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "client/cpp/client.h"
#include "client/cpp/fake_replica.h"

namespace rondo {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using enum FakeReplica::Fault;

Tensor Token(int64_t id) { return Tensor::FromIntegers({1}, {&id, 1}); }

Result<StepReply> Step(Trainer& trainer, int64_t batch) {
  return trainer.Step({.x = Token(batch).view()}, {.kind = v1::LOSS_OUTPUT});
}

std::optional<Code> CodeOf(const auto& result) {
  return result ? std::nullopt : std::optional(result.error().code);
}

class ReplicasTest : public ::testing::Test {
 protected:
  Tape Keep() const {
    return client_.Forward("m", {.x = x_.view()}, {.keep_tape = true})
        .value()
        .tape.value_or(Tape());
  }
  Result<BackwardReply> Spend(const Tape& tape) const {
    return client_.Backward(tape, {.dy = x_.view()});
  }
  FakeReplica& HomeOf(const Tape& tape) {
    return tape.handle.starts_with(one_.address + "/") ? one_ : other_;
  }

  const Tensor x_ = Token(7);
  FakeReplica one_, other_;
  const Client client_{one_.address + "," + other_.address};
};

TEST_F(ReplicasTest, ATapeServesOnceOnItsOwnReplica) {
  EXPECT_FALSE(client_.Forward("m", {.x = x_.view()}).value().tape);
  const Tape tape = Keep();
  EXPECT_EQ(Spend(tape).value().gradients.at("dx").bytes, x_.bytes);
  EXPECT_EQ(CodeOf(Spend(tape)), Code::kNotFound);
  EXPECT_EQ(CodeOf(Spend(Tape())), Code::kInvalidArgument);
}

TEST_F(ReplicasTest, ATapeWhoseReplicaHasGoneIsNotFoundAndTheNextIsKeptElsewhere) {
  const Tape tape = Keep();
  HomeOf(tape).Stop();
  EXPECT_EQ(CodeOf(Spend(tape)), Code::kNotFound);
  EXPECT_TRUE(Spend(Keep()));
}

TEST_F(ReplicasTest, EachTrainerStaysOnItsReplicaThroughRetries) {
  for (int made = 0; made < 2; ++made) {
    Trainer trainer = client_.CreateTrainer("m", {}).value();
    FakeReplica& home = trainer.info().id() == one_.address ? one_ : other_;
    home.set_faults({kLoseRequest, kLoseReply, kLoseReply, kNone, kLoseReply});
    for (const int64_t batch : {5, 5, 6}) EXPECT_EQ(Step(trainer, batch).value().loss, batch);
    EXPECT_EQ(trainer.info().steps(), 3);
  }
  EXPECT_THAT(one_.batches(), ElementsAre(5, 5, 6));
  EXPECT_THAT(other_.batches(), ElementsAre(5, 5, 6));
}

TEST_F(ReplicasTest, ATrainerIsMadeOnAReplicaThatAnswers) {
  one_.Stop();
  for (int made = 0; made < 2; ++made) {
    const Trainer trainer = client_.CreateTrainer("m", {}, {.seed = 9}).value();
    EXPECT_EQ(trainer.info().id(), other_.address);
    EXPECT_EQ(trainer.info().seed(), 9);
  }
}

// Its trainer has outlived its client, and sends each call once.
class UnansweredTest : public ::testing::Test {
 protected:
  UnansweredTest() { trainer_.set_retry_timeout({}); }

  FakeReplica replica_;
  Trainer trainer_ = Client(replica_.address).CreateTrainer("m", {}).value();
};

TEST_F(UnansweredTest, AStepIsAppliedOnceWhetherItsBatchOrAnotherFollows) {
  int64_t batch = 0;
  for (const FakeReplica::Fault fault : {kLoseRequest, kLoseReply}) {
    for (const bool repeats : {true, false}) {
      replica_.set_faults({fault});
      EXPECT_EQ(CodeOf(Step(trainer_, ++batch)), Code::kUnavailable);
      if (!repeats) ++batch;
      EXPECT_EQ(Step(trainer_, batch).value().step, batch);
    }
  }
  EXPECT_THAT(replica_.batches(), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_F(UnansweredTest, AStepStaysUnansweredWhereItsRetryFindsTheServerBusy) {
  replica_.set_faults({kLoseReply, kBusy});
  EXPECT_EQ(CodeOf(Step(trainer_, 1)), Code::kUnavailable);
  EXPECT_EQ(CodeOf(Step(trainer_, 1)), Code::kResourceExhausted);
  EXPECT_EQ(Step(trainer_, 2).value().step, 2);
  EXPECT_THAT(replica_.batches(), ElementsAre(1, 2));
}

TEST_F(UnansweredTest, ARefusedStepIsNotSentAgain) {
  replica_.set_faults({kBusy});
  EXPECT_EQ(CodeOf(Step(trainer_, 1)), Code::kResourceExhausted);
  EXPECT_EQ(CodeOf(Step(trainer_, -1)), Code::kInvalidArgument);
  EXPECT_EQ(CodeOf(trainer_.Step({.x = Token(3).view()}, StepLoss())), Code::kInvalidArgument);
  EXPECT_EQ(Step(trainer_, 2).value().step, 1);
  EXPECT_THAT(replica_.batches(), ElementsAre(2));
}

TEST_F(UnansweredTest, OnlyAForwardForTrainingRetriesTheStepFirst) {
  replica_.set_faults({kLoseRequest});
  EXPECT_EQ(CodeOf(Step(trainer_, 4)), Code::kUnavailable);
  const auto seen = [&](bool training) {
    const auto outputs = trainer_.Forward({.x = Token(0).view()}, {.training = training});
    return outputs.value().at("y").view().ToIntegers();
  };
  EXPECT_THAT(seen(false), IsEmpty());
  EXPECT_THAT(seen(true), ElementsAre(4));
}

TEST_F(UnansweredTest, APublishIsNeverSentAgain) {
  trainer_.set_retry_timeout(std::chrono::seconds(10));
  replica_.set_faults({kLoseReply});
  EXPECT_EQ(CodeOf(trainer_.Publish()), Code::kUnavailable);
  EXPECT_EQ(trainer_.Publish().value(), 3);
}

}  // namespace
}  // namespace rondo

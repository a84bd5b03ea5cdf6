// What messages do to sequences.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>
#include <ranges>

#include "base/format.h"
#include "server/model/testing.h"
#include "server/runtime/streams/testing.h"

namespace rondo::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;
using ::testing::StartsWith;
using Chunks = std::vector<Script::Chunk>;

class PendingMessageTest : public StreamsTest {
 protected:
  // Cuts each sequence at random, and sends every message before it reads any reply.
  void PlayAtRandom(const Model& model, uint32_t seed) {
    std::mt19937 random(seed);
    const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
    std::vector<int64_t> lengths(1 + below(9));
    for (int64_t& length : lengths) length = below(80);
    const Script script(model, lengths);
    Caller caller(*streams_);
    Draft all;
    all.opens.resize(lengths.size());
    std::iota(all.opens.begin(), all.opens.end(), 0);
    ASSERT_EQ(caller.Ask(all).Complaints(), "");

    std::vector<Chunks> messages;
    for (std::vector<int64_t> at(lengths.size()); at != lengths;) {
      Chunks& chunks = messages.emplace_back();
      std::ranges::shuffle(all.opens, random);
      for (const SequenceId id : all.opens | std::views::take(1 + below(9))) {
        chunks.push_back(
            {id, at[id], std::min(below(2) * below(33) + below(2), lengths[id] - at[id])});
        at[id] += chunks.back().length;
      }
      caller.Send(script.Feed(chunks));
    }
    for (const Chunks& chunks : messages) {
      const Answer answer = caller.Receive();
      ASSERT_EQ(answer.Complaints() + script.Misses(answer, chunks), "");
    }
    const Answer last = caller.Ask({.exports = all.opens, .closes = all.opens});
    for (const SequenceId id : all.opens) {
      EXPECT_EQ(script.MissesLastState(last.snapshots.at(id), id), "");
    }
  }
};

TEST_P(PendingMessageTest, AnyChunkingEqualsOneForwardPass) {
  uint32_t seed = 0;
  for (const Cell cell : kCells) {
    for (const DType precision : {DType::kF32, DType::kF16, DType::kBF16}) {
      StackSpec spec{{cell, precision, 20, 40}, 1 + ++seed % 2, 1};
      if (cell == Cell::kLstm && precision == DType::kF32) spec.projection_size = 24;
      const Model& model = *Serve(RandomModel(spec)).model;
      for (uint32_t round = 0; round < 4; ++round) {
        SCOPED_TRACE(Format("{} {}, round {}", Name(cell), Name(precision), round));
        PlayAtRandom(model, 4 * seed + round);
      }
    }
  }
  EXPECT_EQ(UsedSlots(), 0);
}

TEST_P(PendingMessageTest, AGapOrARepeatFailsThatSequenceAloneAndChangesNothing) {
  Caller caller(*streams_);
  ASSERT_EQ(script_.Play(caller, {{0, 0, 4}, {1, 0, 4}, {2, 0, 4}}, {.opens = {0, 1, 2}}), "");
  const Chunks chunks = {{0, 5, 2}, {1, 4, 3}, {2, 3, 2}};
  const Answer answer = caller.Ask(script_.Feed(chunks, {.closes = {0}}));
  EXPECT_EQ(answer.Complaints(),
            "FAILED_PRECONDITION: sequence 0 is at position 4, so a chunk at 5 is a gap"
            "FAILED_PRECONDITION: sequence 2 is at position 4, so a chunk at 3 is a repeat");
  EXPECT_EQ(script_.Misses(answer, chunks), "");
  EXPECT_EQ(script_.Play(caller, {{0, 4, 2}, {1, 7, 3}, {2, 4, 2}}), "");
}

TEST_P(PendingMessageTest, AMalformedMessageIsRefusedWholeAndTheStreamGoesOn) {
  Caller caller(*streams_);
  const auto refusal = [&](const auto& spoil) {
    Draft draft = script_.Feed({{0, 0, 4}}, {.opens = {0}});
    spoil(draft);
    return caller.Ask(draft).Complaints();
  };
  EXPECT_THAT(refusal([](Draft& d) { d.lengths = {5}; }), HasSubstr("the sum of the chunks'"));
  EXPECT_THAT(refusal([](Draft& d) { d.lengths = {-4}; }), HasSubstr("lengths[0] is -4"));
  EXPECT_THAT(refusal([](Draft& d) { d.positions = {}; }), HasSubstr("0 positions"));
  EXPECT_THAT(refusal([](Draft& d) { d.x = {}; }), HasSubstr("no x"));
  EXPECT_THAT(refusal([](Draft& d) { d.forks = {1}; }), HasSubstr("0 parents"));
  EXPECT_THAT(refusal([](Draft& d) { d.model = "other"; }), HasSubstr("open another stream"));
  EXPECT_THAT(refusal([](Draft& d) { d.h0 = d.x; }), HasSubstr("h0 has shape [4, 5]"));
  EXPECT_THAT(refusal([](Draft& d) { d.x = Tensor::Zeros(DType::kF32, {4, 6}); }),
              HasSubstr("x has shape [4, 6]"));
  EXPECT_EQ(UsedSlots(), 0);
  EXPECT_EQ(script_.Play(caller, {{0, 0, 4}}, {.opens = {0}}), "");
}

TEST_P(PendingMessageTest, IdsArePrivateToTheirCall) {
  Caller first(*streams_), second(*streams_);
  ASSERT_EQ(script_.Play(first, {{0, 0, 4}}, {.opens = {0}}), "");
  EXPECT_THAT(second.Ask({.exports = {0}}).Complaints(), StartsWith("NOT_FOUND"));
  EXPECT_EQ(script_.Play(second, {{1, 0, 9, 0}}, {.opens = {0}}), "");
  EXPECT_THAT(first.Ask({.opens = {0}}).Complaints(), StartsWith("ALREADY_EXISTS"));
  EXPECT_EQ(script_.Play(first, {{0, 4, 4}}), "");
}

TEST_P(PendingMessageTest, ASnapshotGoesOnElsewhereAndAsAnInitialState) {
  Caller first(*streams_), second(*streams_);
  Saved saved =
      first.Ask(script_.Feed({{0, 0, 9}}, {.opens = {0}, .exports = {0}})).snapshots.at(0);
  EXPECT_EQ(script_.Play(second, {{0, 9, 5}}, {.imports = {{0, saved}}}), "");

  for (Tensor& tensor : saved.state) tensor.shape.insert(tensor.shape.begin() + 1, 1);
  const Chunks rest = {{0, 9, 5, 1}};
  Draft draft = script_.Feed(rest, {.opens = {1}, .h0 = saved.state[0], .c0 = saved.state[1]});
  draft.positions = {0};
  EXPECT_EQ(script_.Misses(second.Ask(draft), rest), "");
}

TEST_P(PendingMessageTest, ASnapshotOfAnotherModelOrShapeIsRefusedByName) {
  Caller caller(*streams_);
  const Saved good = caller.Ask({.opens = {0}, .exports = {0}, .closes = {0}}).snapshots.at(0);
  const auto refusal = [&](const auto& spoil) {
    Saved saved = good;
    spoil(saved);
    return caller.Ask({.imports = {{1, saved}}}).Complaints();
  };
  EXPECT_THAT(refusal([](Saved& s) { s.hash = "other"; }),
              AllOf(HasSubstr(R"("saved" version 7)"), HasSubstr(R"("random" version 1)")));
  EXPECT_THAT(refusal([](Saved& s) { s.format = 2; }), HasSubstr("format 2"));
  EXPECT_THAT(refusal([](Saved& s) { s.position = -1; }), HasSubstr("position is -1"));
  EXPECT_THAT(refusal([](Saved& s) { s.state.pop_back(); }),
              HasSubstr("needs f32 [2, 12], f32 [2, 12]"));
  EXPECT_EQ(UsedSlots(), 0);
}

TEST_P(PendingMessageTest, AForkBeginsWhereItsParentWasBeforeTheMessagesChunks) {
  Caller caller(*streams_);
  ASSERT_EQ(script_.Play(caller, {{0, 0, 6}}, {.opens = {0}}), "");
  const Draft forks = {.forks = {7, 8}, .parents = {0, 7}};
  EXPECT_EQ(script_.Play(caller, {{0, 6, 3}, {0, 6, 1, 7}}, forks), "");
  EXPECT_EQ(script_.Play(caller, {{0, 7, 4, 7}, {0, 6, 9, 8}}, {.closes = {0}}), "");
  EXPECT_THAT(caller.Ask({.forks = {9}, .parents = {0}}).errors, ElementsAre(Key(9)));
  EXPECT_EQ(UsedSlots(), 2);
}

TEST_P(PendingMessageTest, FullSlotsRefuseNewSequencesAndKeepTheLiveOnes) {
  Caller caller(*streams_);
  Draft many;
  many.opens.resize(kSlots * version_->loaded.size() + 1);
  std::iota(many.opens.begin(), many.opens.end(), 0);
  const Answer answer = caller.Ask(many);
  EXPECT_THAT(answer.errors, ElementsAre(Key(many.opens.back())));
  EXPECT_THAT(answer.Complaints(), AllOf(StartsWith("RESOURCE_EXH"), HasSubstr("--max-sequences")));
  EXPECT_EQ(script_.Play(caller, {{0, 0, 3}}, {.closes = {0}}), "");
  EXPECT_EQ(caller.Ask({.opens = {0}}).Complaints(), "");
}

TEST_P(PendingMessageTest, StreamsAreSpreadOverTheDevicesWhole) {
  Caller first(*streams_), second(*streams_);
  first.Ask({.opens = {0, 1, 2, 3, 4}});
  second.Ask({.opens = {0, 1}});
  first.Ask({.opens = {5}, .closes = {0}});
  second.Ask({.opens = {2}});
  const bool several = version_->loaded.size() > 1;
  EXPECT_EQ(version_->loaded.front()->sequences(), several ? 5 : 8);
  EXPECT_EQ(version_->loaded.back()->sequences(), several ? 3 : 8);
}

TEST_P(PendingMessageTest, SequencesGoOnAfterMostOthersHaveClosed) {
  Caller caller(*streams_);
  Draft all;
  all.opens.resize(kSlots * version_->loaded.size());
  std::iota(all.opens.rbegin(), all.opens.rend(), 0);
  ASSERT_EQ(script_.Play(caller, {{0, 0, 3}, {2, 0, 5}}, all), "");
  all.opens.resize(all.opens.size() - 3);
  ASSERT_EQ(caller.Ask({.closes = all.opens}).Complaints(), "");
  EXPECT_EQ(script_.Play(caller, {{2, 5, 5}, {1, 0, 2}, {0, 3, 3}, {1, 0, 4, 9}}, {.opens = {9}}),
            "");
  EXPECT_EQ(UsedSlots(), 4);
}

TEST_P(PendingMessageTest, SlotsThatHeldNanAreCleanForTheNextSequence) {
  Caller caller(*streams_);
  const auto count = static_cast<int64_t>(kSlots * version_->loaded.size());
  Draft nans{.positions = std::vector<int64_t>(count),
             .lengths = std::vector<int64_t>(count, 1),
             .x = Tensor::FromFloats({count, 5}, std::vector<float>(count * 5, NAN))};
  nans.opens = nans.chunks =
      std::views::iota(0, count) | std::ranges::to<std::vector<SequenceId>>();
  ASSERT_TRUE(std::isnan(caller.Ask(nans).y.back()));
  Wait(2 * kIdleLimit);
  streams_->ExpireIdle();
  EXPECT_EQ(caller.expiries(), count);
  ASSERT_EQ(caller.Ask({.opens = {0}}).Complaints(), "");
  EXPECT_EQ(script_.Play(caller, {{0, 0, 8}, {1, 0, 8}}, {.opens = {1}}), "");
}

TEST_P(PendingMessageTest, ALongPauseExpiresASequenceAndEveryMessageIsStillAnswered) {
  Caller caller(*streams_);
  caller.Ask({.opens = {0, 1}});
  Wait(0.6 * kIdleLimit);
  ASSERT_EQ(script_.Play(caller, {{1, 0, 1}}), "");
  Wait(0.6 * kIdleLimit);
  for (const int64_t at : {1, 2}) {
    const Chunks chunks = {{0, at - 1, 1}, {1, at, 1}};
    const Answer answer = caller.Ask(script_.Feed(chunks));
    EXPECT_THAT(answer.Complaints(), StartsWith("NOT_FOUND: sequence 0 expired"));
    EXPECT_EQ(script_.Misses(answer, chunks), "");
  }
  EXPECT_EQ(UsedSlots(), 1);
}

TEST_P(PendingMessageTest, ASequenceStaysOnItsVersionWhichGoesWithItsLastSequence) {
  Caller caller(*streams_);
  const Saved saved =
      caller.Ask(script_.Feed({{0, 0, 5}}, {.opens = {0}, .exports = {0}})).snapshots.at(0);
  const Script newer(*Serve(Lstm(2)).model, {40, 40, 40});
  EXPECT_EQ(script_.Play(caller, {{0, 5, 5}, {0, 5, 2, 2}}, {.imports = {{2, saved}}}), "");
  EXPECT_EQ(newer.Play(caller, {{1, 0, 5}}, {.opens = {1}}), "");
  EXPECT_EQ(runtime_->Retired().size(), 1);
  caller.Ask({.closes = {0, 2}});
  while (!runtime_->Retired().empty()) std::this_thread::yield();  // A reply thread may hold a job.
  EXPECT_THAT(caller.Ask({.imports = {{2, saved}}}).Complaints(), HasSubstr("version 2"));
}

TEST_P(PendingMessageTest, ALastStepHeadGivesOneRowForEachChunk) {
  BareStack stack = lstm_.stack();
  stack.after = {LastStep{}};
  const Model model = ModelOf(std::move(stack));
  Serve(model);
  Caller caller(*streams_);
  Answer answer = caller.Ask(script_.Feed({{0, 0, 3}, {1, 0, 0}, {2, 0, 7}}, {.opens = {0, 1, 2}}));
  const auto empty_row = std::span(answer.y).subspan(12, 12);
  EXPECT_THAT(empty_row, ::testing::Each(0));
  answer.y.erase(answer.y.begin() + 12, answer.y.begin() + 24);
  EXPECT_EQ(script_.Misses(answer, {{0, 2, 1}, {2, 6, 1}}), "");
}

INSTANTIATE_TEST_SUITE_P(, PendingMessageTest, DeviceLists(), DeviceListName);

}  // namespace
}  // namespace rondo::testing

// Drives streams at random, against a plain model of what docs/streams.md promises.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <optional>
#include <random>
#include <ranges>

#include "server/runtime/streams/testing.h"

namespace rondo::testing {
namespace {

constexpr int kVersions = 3, kRows = 4, kSteps = 48, kCallers = 4, kIds = 12;

// It plays one row of the script, on one version of the model.
struct PlainSequence {
  int version = 1;
  SequenceId row = 0;
  int64_t position = 0;
  double used = 0;
};
using PlainStream = std::map<SequenceId, PlainSequence>;

// A message, and what its answer has to be.
struct Foreseen {
  bool Fails(SequenceId id, Code code, bool fails = true) {
    if (fails) errors.emplace(id, code);
    return errors.contains(id);
  }

  Draft draft;
  std::map<SequenceId, Code> errors;
  std::vector<std::pair<int, Script::Chunk>> chunks;  // With their versions.
  PlainStream snapshots;
};

class RandomStreamsTest : public StreamsTest {
 protected:
  RandomStreamsTest() {
    for (int version = 1; version <= kVersions; ++version) {
      scripts_.try_emplace(version, Lstm(version), std::vector<int64_t>(kRows, kSteps));
    }
  }

  void Act() {
    const int index = Below(kCallers);
    std::unique_ptr<Caller>& caller = callers_[index];
    if (!caller) caller = std::make_unique<Caller>(*streams_);
    const int choice = Below(40);
    if (choice == 0) return void(version_ = &Serve(Lstm(served_ = 1 + Below(kVersions))));
    if (choice <= 2) return Pause(Below(8));

    std::vector<Foreseen> sent;
    const bool queues = choice % 8 == 4;
    const std::vector<SequenceId> played =
        queues ? SomeOf(plain_[index]) : std::vector<SequenceId>();
    if (queues) Hold(*version_);
    for (int count = queues ? 3 + Below(5) : 1 + Below(3); count > 0; --count) {
      const bool only_feeds = queues && Below(8) > 0;
      caller->Send(
          sent.emplace_back(Compose(plain_[index], only_feeds ? played : std::vector<SequenceId>()))
              .draft);
    }
    Release();
    if (choice == 3 || (choice == 4 && Below(4) == 0)) {  // Cancelled, with those in flight.
      caller.reset();
      plain_[index].clear();
      return;
    }
    std::optional<Answer> last;
    for (const Foreseen& foreseen : sent) {
      Answer answer = caller->Receive();
      Check(answer, foreseen);
      seen_["shared jobs"] += queues && last && last->batch && last->batch == answer.batch &&
                              !played.empty() && foreseen.draft.chunks == played;
      last = std::move(answer);
    }
  }

  int64_t PlainSlots() const { return std::ranges::distance(plain_ | std::views::join); }

  std::mt19937 random_;
  std::array<std::unique_ptr<Caller>, kCallers> callers_;
  std::map<std::string_view, int> seen_;

  int Below(size_t count) { return static_cast<int>(random_() % count); }

 private:
  auto Some(int most) { return std::views::iota(0, Below(most + 1)); }

  std::vector<SequenceId> SomeOf(const PlainStream& stream) {
    std::vector<SequenceId> ids;
    std::ranges::sample(stream | std::views::keys, std::back_inserter(ids), 1 + Below(3), random_);
    return ids;
  }

  void Pause(int seconds) {
    Wait(Seconds(seconds));
    now_ += seconds;
    streams_->ExpireIdle();
    for (PlainStream& stream : plain_) {
      seen_["expiries"] += static_cast<int>(std::erase_if(
          stream, [&](auto& at) { return now_ - at.second.used > kIdleLimit.count(); }));
    }
  }

  bool IsHeld(int version) const {
    return version == served_ || std::ranges::any_of(plain_ | std::views::join, [&](auto& at) {
             return at.second.version == version;
           });
  }

  // Draws a message, and moves the stream on by it. Where some are `played`, it mostly only feeds
  // those.
  Foreseen Compose(PlainStream& stream, std::span<const SequenceId> played) {
    const bool any = played.empty();
    Foreseen next;
    Draft& draft = next.draft;
    PlainStream after = stream;
    const auto touch = [&](SequenceId id) {
      if (stream.contains(id)) stream[id].used = now_;
      if (after.contains(id)) after[id].used = now_;
      return after.contains(id);
    };
    const auto taken = [&](SequenceId id) {
      return next.Fails(id, Code::kAlreadyExists, touch(id));
    };
    const auto missing = [&](SequenceId id) { return next.Fails(id, Code::kNotFound, !touch(id)); };

    for ([[maybe_unused]] const int i : Some(any ? 1 : 0)) {
      const SequenceId id = draft.opens.emplace_back(Below(kIds));
      if (!taken(id)) after[id] = {served_, SequenceId(Below(kRows)), 0, now_};
    }
    if (any && !saved_.empty() && Below(4) == 0) {
      const SequenceId id = Below(kIds);
      auto [snapshot, sequence] = saved_[Below(saved_.size())];
      // A version that nothing holds goes soon, not at once.
      const bool unknown = !IsHeld(sequence.version);
      if (unknown) snapshot.hash = "unknown";
      draft.imports[id] = snapshot;
      sequence.used = now_;
      if (!taken(id) && !next.Fails(id, Code::kFailedPrecondition, unknown)) after[id] = sequence;
    }
    if (any && Below(4) == 0) {
      const SequenceId id = draft.forks.emplace_back(Below(kIds));
      const SequenceId parent = draft.parents.emplace_back(Below(kIds));
      if (!taken(id) && !next.Fails(id, Code::kNotFound, !touch(parent)) &&
          !next.Fails(id, Code::kFailedPrecondition, next.errors.contains(parent))) {
        after[id] = after[parent];
      }
    }
    std::vector<Script::Chunk> chunks;
    for (const int i : any ? Some(5) : std::views::iota(0, static_cast<int>(played.size()))) {
      const SequenceId id = any ? Below(kIds) : played[i];
      PlainSequence absent;
      PlainSequence& sequence = after.contains(id) ? after[id] : absent;
      const bool twice = std::ranges::contains(chunks, id, &Script::Chunk::as);
      const int64_t position = Below(20) == 0 ? Below(kSteps) : sequence.position;
      const int64_t length = std::min<int64_t>(Below(6), kSteps - position);
      next.chunks.emplace_back(sequence.version,
                               chunks.emplace_back(sequence.row, position, length, id));
      if (!missing(id) && !next.Fails(id, Code::kInvalidArgument, twice) &&
          !next.Fails(id, Code::kFailedPrecondition, position != sequence.position)) {
        sequence.position += length;
      }
    }
    draft = scripts_.at(1).Feed(chunks, draft);
    const auto pick = [&] {
      return any || Below(4) == 0 ? Below(kIds) : played[Below(played.size())];
    };
    for ([[maybe_unused]] const int i : Some(any || Below(4) == 0 ? 2 : 0)) {
      const SequenceId id = draft.exports.emplace_back(pick());
      if (!missing(id)) next.snapshots[id] = after[id];
    }
    if (Below(any ? 3 : 20) == 0 && !missing(draft.closes.emplace_back(pick())))
      after.erase(draft.closes[0]);

    for (const SequenceId id : next.errors | std::views::keys) {
      after.erase(id);
      if (stream.contains(id)) after[id] = stream[id];
    }
    stream = after;
    return next;
  }

  void Check(const Answer& answer, const Foreseen& foreseen) {
    ASSERT_TRUE(answer.accepted) << answer.Complaints();
    std::map<SequenceId, Code> errors;
    for (const auto& [id, error] : answer.errors) ++seen_[Name(errors[id] = error.code)];
    ASSERT_EQ(errors, foreseen.errors) << answer.Complaints();

    auto y = answer.y.begin();
    for (const auto& [version, chunk] : foreseen.chunks) {
      const int64_t size = chunk.length * lstm_.signature.output_size;
      const bool failed = errors.contains(chunk.as.value_or(0));
      if (size == 0 || (failed && answer.y.empty())) continue;
      ASSERT_LE(size, answer.y.end() - y);
      const Answer own{.y = {y, y + size}};
      y += size;
      if (failed) {
        EXPECT_EQ(own.y, std::vector<float>(size));
      } else {
        EXPECT_EQ(scripts_.at(version).Misses(own, {chunk}), "");
        ++seen_[version == served_ ? "chunks" : "chunks of retired versions"];
      }
    }
    ASSERT_EQ(answer.snapshots.size(), foreseen.snapshots.size());
    for (const auto& [id, sequence] : foreseen.snapshots) {
      const Saved& snapshot = answer.snapshots.at(id);
      EXPECT_EQ(snapshot.position, sequence.position);
      EXPECT_EQ(snapshot.hash, "hash" + std::to_string(sequence.version));
      saved_.emplace_back(snapshot, sequence);
    }
  }

  std::map<int, Script> scripts_;
  std::array<PlainStream, kCallers> plain_;
  std::vector<std::pair<Saved, PlainSequence>> saved_;
  int served_ = 1;
  double now_ = 0;
};

// --gtest_shuffle with --gtest_repeat tries other seeds.
TEST_P(RandomStreamsTest, EveryAnswerIsThePlainModels) {
  random_.seed(GTEST_FLAG_GET(shuffle) ? ::testing::UnitTest::GetInstance()->random_seed() : 0);
  for (int action = 0; action < 3000 && !HasFailure(); ++action) {
    SCOPED_TRACE(action);
    Act();
    EXPECT_EQ(UsedSlots(), PlainSlots());
  }
  for (const char* kind :
       {"chunks", "shared jobs", "chunks of retired versions", "expiries", "NOT_FOUND",
        "ALREADY_EXISTS", "FAILED_PRECONDITION", "INVALID_ARGUMENT"}) {
    EXPECT_GT(seen_[kind], 20) << kind;
  }
  callers_ = {};
  EXPECT_EQ(UsedSlots(), 0);
}

TEST_P(RandomStreamsTest, ANewSequenceJoinsItsStreamsDeviceUnlessThatIsFullOrClearlyAhead) {
  constexpr int64_t kLead = kSlots / 8;
  struct Placed {
    std::map<SequenceId, size_t> devices;
    std::map<size_t, SequenceId> latest;  // Of the devices that it has sequences on.
  };
  std::array<Placed, kCallers> placed;
  std::vector<int64_t> loads(version_->loaded.size());
  for (auto& caller : callers_) caller = std::make_unique<Caller>(*streams_);
  for (SequenceId id = 0; id < 2000; ++id) {
    const int index = Below(1 + Below(kCallers));
    auto& [devices, latest] = placed[index];
    if (const bool grows = id / 500 % 2 == 0; Below(4) > 0 ? !grows : grows) {
      if (devices.empty()) continue;
      const auto [closed, device] = *std::next(devices.begin(), Below(devices.size()));
      ASSERT_EQ(callers_[index]->Ask({.closes = {closed}}).Complaints(), "");
      devices.erase(closed);
      --loads[device];
      if (!std::ranges::contains(devices | std::views::values, device)) latest.erase(device);
    } else {
      size_t device = std::ranges::min_element(loads) - loads.begin();
      if (!latest.empty()) {
        const size_t own =
            std::ranges::max_element(latest, {}, [](auto& at) { return at.second; })->first;
        if (loads[own] < kSlots && loads[own] - loads[device] < kLead) device = own;
      }
      ASSERT_EQ(callers_[index]->Ask({.opens = {id}}).errors.empty(), loads[device] < kSlots);
      if (loads[device] == kSlots) continue;
      ++loads[devices[id] = device];
      latest[device] = id;
    }
    for (const auto& [loaded, load] : std::views::zip(version_->loaded, loads))
      ASSERT_EQ(loaded->sequences(), load) << id;
  }
  callers_ = {};
}

INSTANTIATE_TEST_SUITE_P(, RandomStreamsTest, DeviceLists(), DeviceListName);

}  // namespace
}  // namespace rondo::testing

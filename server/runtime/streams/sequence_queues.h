// Sequences that outlive a call: each request names its own, and says whether it is the first or
// last.
#pragma once

#include <compare>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "server/runtime/job.h"
#include "server/runtime/runtime.h"
#include "server/runtime/streams/sequences.h"

namespace rondo {

// A sequence's requests run one at a time, in the order of their arrival, on the version of the
// model that it began with. One that fails has changed nothing. Any thread may call it.
class SequenceQueues {
 public:
  struct Options {
    Seconds idle_limit{300};  // Zero for none.
    std::function<Clock::time_point()> now = Clock::now;
    std::function<void(const std::string& model)> on_opened = [](auto&) {};
    std::function<void(const std::string& model)> on_expired = [](auto&) {};
  };

  struct Key {
    std::string caller, model;
    std::string id;  // As errors show it.

    auto operator<=>(const Key&) const = default;
  };

  struct Turn {
    bool start = false, end = false;  // A start replaces any sequence of that name.
    Quota* quota = nullptr;
    // A job of one row on that loaded model, without its `done`. It is given the sequence's
    // remainder, and leaves there the one that follows the job.
    std::move_only_function<Result<Job>(std::shared_ptr<LoadedModel>, Remainder&)> make;
    std::move_only_function<void(Result<Outcome>)> done;
    std::string version;  // That a start asks for. Empty for the one whose turn it is.
  };

  SequenceQueues(const Runtime& runtime, Options options)
      : runtime_(runtime), options_(std::move(options)), sequences_(options_.idle_limit) {}
  // Waits for its requests.
  ~SequenceQueues();

  void Submit(const Key& key, Turn turn);
  // Ends the sequence of a turn whose outputs are lost. Only that turn's `done` may call it.
  void Close(const Key& key);
  void ExpireIdle();
  // Whether a live sequence has a request, or may have had one within that time.
  bool IsInUse(Seconds lately);
  Seconds idle_limit() const { return options_.idle_limit; }

 private:
  static constexpr SequenceId kNone = 0;

  // It lasts while it has a sequence or a turn.
  struct Queue {
    SequenceId id = kNone;
    SequenceId starting = kNone;  // It takes the place of `id` if the first turn succeeds.
    std::deque<Turn> turns;       // The first is running.
    Remainder remainder;  // The sequence's if the first turn succeeds. Only that turn touches it.
  };
  struct Claimed {
    std::shared_ptr<LoadedModel> loaded;
    int32_t slot = 0;
  };
  using Position = std::map<Key, Queue>::iterator;

  void RunTurns(Position at);
  Status Begin(Position at, Turn& turn);
  // The sequence that the turn runs on, which is busy until End. It gives the queue its remainder.
  Result<Claimed> Claim(Position at, const Turn& turn);
  // Returns whether another turn waits.
  bool End(Position at, Result<Outcome> outcome);
  // Makes the first turn's changes to its sequence. The lock is held.
  void Settle(Position at, const Turn& turn, bool succeeded);

  const Runtime& runtime_;
  const Options options_;
  std::mutex mutex_;  // Guards the four below.
  std::map<Key, Queue> queues_;
  Sequences sequences_;
  SequenceId last_id_ = kNone;
  Clock::time_point last_use_;  // Of a sequence that stayed open.
  std::condition_variable ended_;
};

}  // namespace rondo

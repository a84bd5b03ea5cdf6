// Live sequences by their ids: those of one stream, or those that outlive a call.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/result.h"
#include "server/runtime/job.h"
#include "server/runtime/loaded_model.h"
#include "server/runtime/streams/frames.h"
#include "server/runtime/streams/message.h"

namespace rondo {

// Clients choose ids, so it is seeded: no choice fills one bucket.
struct SequenceHash {
  size_t operator()(SequenceId id) const noexcept;
};

struct Sequence {
  static constexpr int32_t kIdle = -1;

  void Release(Clock::time_point now) {
    entry = kIdle;
    used = now;
  }

  Slot slot;
  int64_t position = 0;
  Clock::time_point used;
  int32_t entry = kIdle;  // Its place in the message that is running on it.
  // What a reset gives it, where that has held inputs. Otherwise null.
  std::shared_ptr<const std::string> after_reset;
  Remainder remainder;
  // Of an imported snapshot that had no config. Until the next step, an export gives the same.
  std::optional<int64_t> position_without_config;
};

// Not thread-safe. A sequence stays where it is until it is removed.
class Sequences {
 public:
  // Zero is no limit.
  explicit Sequences(Seconds idle_limit) : idle_limit_(idle_limit) {}

  bool empty() const { return live_.empty(); }
  bool contains(SequenceId id) const { return live_.contains(id); }
  std::vector<SequenceId> Ids() const;

  // Null where there is none. One that has been idle for too long expires first.
  Sequence* Find(SequenceId id, Clock::time_point now);
  // Why Find gave null.
  Error Missing(SequenceId id) const;
  bool IsBusy(SequenceId id) const;

  Sequence& Add(SequenceId id, Slot slot);
  void Remove(SequenceId id) { live_.erase(id); }
  void Clear() { live_.clear(); }

  void ExpireIdle(Clock::time_point now);
  // How many have expired since the last call.
  int64_t TakeExpiries() { return std::exchange(expiries_, 0); }

 private:
  using IdSet = std::unordered_set<SequenceId, SequenceHash>;

  // Notes that it has expired, if it has.
  bool Expires(SequenceId id, const Sequence& sequence, Clock::time_point now);

  Seconds idle_limit_;
  std::unordered_map<SequenceId, Sequence, SequenceHash> live_;
  IdSet expired_, expired_earlier_;  // The latest ones, for their errors' sake.
  int64_t expiries_ = 0;
};

}  // namespace rondo

// Live sequences by their ids: those of one stream, or those that outlive a call.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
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

// What every chunk needs of its sequence. It is small, since it is seldom in the cache.
struct Sequence {
  static constexpr int32_t kIdle = -1;

  void Release(Clock::time_point now) {
    entry = kIdle;
    used = now;
  }
  const Model& model() const { return loaded->model(); }

  SequenceId id = 0;
  int64_t position = 0;
  Clock::time_point used;
  LoadedModel* loaded = nullptr;  // These two are its slot's. Null where there is no sequence.
  int32_t slot = 0;
  int32_t entry = kIdle;  // Its place in the message that is running on it.
};

struct SequenceDetails {
  // What a reset gives it, where that has held inputs. Otherwise null.
  std::shared_ptr<const std::string> after_reset;
  Remainder remainder;
  // Of an imported snapshot that had no config. Until the next step, an export gives the same.
  std::optional<int64_t> position_without_config;
};

// Not thread-safe. A sequence keeps its index until Shrink, and its address until Add.
class Sequences {
 public:
  // Zero is no limit.
  explicit Sequences(Seconds idle_limit);

  bool contains(SequenceId id) const { return Search(id) != kAbsent; }
  std::vector<SequenceId> Ids() const;

  // Null where there is none. One that has been idle for too long expires first.
  Sequence* Find(SequenceId id, Clock::time_point now) {
    // Clients tend to name them in the order in which they opened them.
    const bool is_next = next_ < all_.size() && all_[next_].id == id && all_[next_].loaded;
    const int32_t index = is_next ? static_cast<int32_t>(next_) : Search(id);
    if (index == kAbsent) return nullptr;
    next_ = index + 1;
    if (!IsOverdue(all_[index], now)) return &all_[index];
    Expire(id);
    return nullptr;
  }
  // Why Find gave null.
  Error Missing(SequenceId id) const;
  bool IsBusy(SequenceId id) const;
  // So many are about to be used.
  void Prefetch(size_t count) const;

  Sequence& operator[](int32_t index) { return all_[index]; }
  int32_t IndexOf(const Sequence& sequence) const {
    return static_cast<int32_t>(&sequence - all_.data());
  }
  SequenceDetails& DetailsOf(const Sequence& sequence) { return rest_[IndexOf(sequence)].details; }

  // For a loaded model that one of them is on. Copies of the result count apart from those of other
  // streams, so that threads share no counter.
  const std::shared_ptr<LoadedModel>& Share(const LoadedModel* loaded) const;
  // The device that it last added a sequence to, of those that still have any. Null for none.
  const Device* latest_device() const;

  Sequence& Add(SequenceId id, Slot slot);
  void Remove(SequenceId id);
  // Gives back memory where most of them have gone.
  void Shrink();
  void Clear();

  void ExpireIdle(Clock::time_point now);
  // How many have expired since the last call.
  int64_t TakeExpiries() { return std::exchange(expiries_, 0); }

 private:
  using IdSet = std::unordered_set<SequenceId, SequenceHash>;
  static constexpr int32_t kAbsent = -1;

  struct Rest {
    std::optional<Slot> slot;
    SequenceDetails details;
  };
  struct Placement {
    std::shared_ptr<LoadedModel> loaded;
    int64_t sequences = 0;
  };

  size_t size() const { return all_.size() - free_.size(); }
  bool IsOverdue(const Sequence& sequence, Clock::time_point now) const {
    return sequence.entry == Sequence::kIdle && now - sequence.used > longest_idle_;
  }
  void Expire(SequenceId id);

  // The bucket that has that id, or else the empty one where it belongs.
  size_t BucketOf(SequenceId id) const;
  int32_t Search(SequenceId id) const { return buckets_[BucketOf(id)]; }
  void Vacate(size_t bucket);
  void Rehash();

  std::vector<Sequence> all_;
  size_t next_ = 0;  // The index after the one that was last found.
  Clock::duration longest_idle_;
  std::vector<Placement> placements_;  // The one that was last added to is last.
  std::vector<int32_t> free_;          // Indices.
  int64_t expiries_ = 0;
  std::vector<Rest> rest_;        // By index.
  std::vector<int32_t> buckets_;  // Of indices, with linear probing. Half are empty at least.
  Seconds idle_limit_;
  IdSet expired_, expired_earlier_;  // The latest ones, for their errors' sake.
};

}  // namespace rondo

// A device's queues, and whose turn it is.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "server/runtime/backlog.h"
#include "server/runtime/batcher.h"
#include "server/runtime/running_batch.h"

namespace rondo {

// Jobs of about one size. It runs one batch of them at a time.
struct Lane {
  bool live = false;  // Whether they are of live sequences.
  Batcher waiting;
  Backlog backlog;
  std::unique_ptr<RunningBatch> running;  // Only the device's thread touches it.
  Seconds spent{};
};

// Live sequences get as much of the device's time as all other work together, where they want it.
// Within each half, the lane that has had the least goes next. A lane saves no time up while it has
// no work, but comes back ahead of the lane that is running. So short work waits for one turn, and
// not for a batch. Not thread-safe.
class Lanes {
 public:
  static constexpr size_t kLastSize = 4;

  // From 0, which takes an eighth of a window at most. Each next size is eight times as large.
  static size_t SizeOf(const Call& call, int64_t window_work);

  // Each model has its own, but for long calls in no sequence. Those take turns by size alone,
  // which bounds the memory of the batches that are under way.
  Lane& Of(const LoadedModel* model, bool live, size_t size);
  // The model has no jobs.
  void Forget(const LoadedModel* model);

  // After a job has joined it.
  void Wake(Lane& lane);
  bool idle() const { return groups_[0].busy.empty() && groups_[1].busy.empty(); }

  // These four are for the device's thread. Next gives null where it is idle.
  Lane* Next();
  void Charge(Lane& lane, Seconds time);
  Jobs TakeAbandoned();
  bool HasPausedBatch() const;

 private:
  // A clock is what the last one to be chosen had spent before its turn.
  struct Group {
    std::vector<Lane*> busy;
    Seconds clock{}, spent{};
  };

  static void DropIdle(Group& group);

  std::map<std::tuple<const LoadedModel*, bool, size_t>, Lane> lanes_;
  std::array<Group, 2> groups_;  // By whether they are live.
  Seconds clock_{};
};

}  // namespace rondo

// A queue of jobs, from which batches are taken.
#pragma once

#include <cstdint>

#include "server/runtime/job.h"

namespace rondo {

// Not thread-safe.
class Batcher {
 public:
  // What later jobs may bring a batch to. The oldest job runs whatever its size.
  static constexpr int64_t kMaxSequences = 4096;  // Staged calls have their own limit.
  static constexpr int64_t kMaxTokens = int64_t{1} << 17;
  static constexpr int64_t kMaxBytes = int64_t{512} << 20;

  bool empty() const { return jobs_.empty(); }
  const Job& oldest() const { return jobs_.front(); }
  void Push(Jobs jobs) { jobs_.splice(jobs_.end(), jobs); }
  void PushFirst(Jobs jobs) { jobs_.splice(jobs_.begin(), jobs); }

  // Moves the jobs that nobody waits for to `abandoned`.
  void TakeAbandoned(Jobs& abandoned);

  // The oldest job, and each later one that can run with it. Never waits for more.
  Jobs Take();

 private:
  Jobs jobs_;
};

}  // namespace rondo

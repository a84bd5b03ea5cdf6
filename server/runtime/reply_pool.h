// Threads that deliver replies, so that a device's own thread can begin its next batch.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "server/runtime/job.h"

namespace rondo {

// Whoever posts wakes one thread at most, and that wakes the next. Any thread may call it.
class ReplyPool {
 public:
  using Task = std::move_only_function<void()>;

  // One thread that has no task looks for the next for `spin`, before it sleeps.
  explicit ReplyPool(int threads, std::chrono::microseconds spin = {});

  void Post(Task task);
  void Post(std::vector<Task> tasks);
  // Such tasks share one thread, which leaves the others for short ones.
  void PostLong(Task task);
  // Runs it there, and counts it as one of its own.
  void PostTo(Executor& executor, Task task);
  // Waits until every task so far has run and has been destroyed.
  void Flush();
  // The same, but no longer than that.
  void FlushUntil(std::chrono::steady_clock::time_point deadline);

 private:
  void Serve(const std::stop_token& stop);
  void RunLongTasks();
  // Unlocks.
  void WakeIfNeeded(std::unique_lock<std::mutex>& lock);

  const std::chrono::microseconds spin_;
  std::mutex mutex_;  // Guards the four below.
  std::deque<Task> tasks_;
  std::deque<Task> long_tasks_;  // The first is running.
  size_t unfinished_ = 0;
  bool spinning_ = false;
  std::atomic<bool> has_tasks_ = false;
  std::condition_variable_any posted_;
  std::condition_variable finished_;
  std::vector<std::jthread> threads_;
};

}  // namespace rondo

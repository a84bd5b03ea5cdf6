// Threads that deliver replies, so that a device's own thread can begin its next batch.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace rondo {

// Any thread may call it.
class ReplyPool {
 public:
  explicit ReplyPool(int threads);

  void Post(std::move_only_function<void()> task);
  // Waits until every task so far has run and has been destroyed.
  void Flush();
  // The same, but no longer than that.
  void FlushUntil(std::chrono::steady_clock::time_point deadline);

 private:
  void Serve(const std::stop_token& stop);

  std::mutex mutex_;  // Guards the two below.
  std::deque<std::move_only_function<void()>> tasks_;
  int unfinished_ = 0;
  std::condition_variable_any posted_;
  std::condition_variable finished_;
  std::vector<std::jthread> threads_;
};

}  // namespace rondo

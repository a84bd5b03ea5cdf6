// A thread for the slow work that one model's jobs need before their batch.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "base/result.h"

namespace rondo {

// Any thread may call it. Its thread starts with the first task, and tasks run in their order. None
// is left when it is destroyed, which no task of its own may do.
class Preparer {
 public:
  // Comes before Post, and fails where there can be no more threads.
  Status Start();
  void Post(std::move_only_function<void()> task);

 private:
  void Serve(const std::stop_token& stop);

  std::mutex mutex_;  // Guards all below.
  std::deque<std::move_only_function<void()>> tasks_;
  std::condition_variable_any posted_;
  std::jthread thread_;
};

}  // namespace rondo

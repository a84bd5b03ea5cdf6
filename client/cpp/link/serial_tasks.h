// Tasks that run in order, one at a time, on whichever thread comes for them.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <utility>

namespace rondo {

// Any thread may call it.
class SerialTasks {
 public:
  // Returns whether a call of Run has to follow. Otherwise one is due or under way.
  bool Add(std::move_only_function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    return !std::exchange(running_, true);
  }

  void Run() {
    for (std::unique_lock lock(mutex_); (running_ = !tasks_.empty()); lock.lock()) {
      std::move_only_function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
    }
  }

 private:
  std::mutex mutex_;  // Guards the two below.
  std::deque<std::move_only_function<void()>> tasks_;
  bool running_ = false;
};

}  // namespace rondo

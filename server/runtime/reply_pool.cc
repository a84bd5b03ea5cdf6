#include "server/runtime/reply_pool.h"

#include <algorithm>
#include <utility>

#include "base/spin.h"

namespace rondo {

ReplyPool::ReplyPool(int threads, std::chrono::microseconds spin) : spin_(spin), threads_(threads) {
  for (std::jthread& thread : threads_)
    thread = std::jthread(std::bind_front(&ReplyPool::Serve, this));
}

void ReplyPool::Post(Task task) {
  std::vector<Task> tasks;
  tasks.push_back(std::move(task));
  Post(std::move(tasks));
}

void ReplyPool::Post(std::vector<Task> tasks) {
  std::unique_lock lock = LockBriefly(mutex_, spin_);
  unfinished_ += tasks.size();
  std::ranges::move(tasks, std::back_inserter(tasks_));
  WakeIfNeeded(lock);
}

void ReplyPool::PostLong(Task task) {
  std::unique_lock lock(mutex_);
  long_tasks_.push_back(std::move(task));
  if (long_tasks_.size() > 1) return;
  lock.unlock();
  Post([this] { RunLongTasks(); });
}

void ReplyPool::RunLongTasks() {
  for (std::unique_lock lock(mutex_); !long_tasks_.empty(); long_tasks_.pop_front()) {
    Task task = std::move(long_tasks_.front());
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
  }
}

void ReplyPool::PostTo(Executor& executor, Task task) {
  {
    const auto lock = LockBriefly(mutex_, spin_);
    ++unfinished_;
  }
  executor.Execute([this, task = std::move(task)]() mutable {
    std::exchange(task, nullptr)();
    const auto lock = LockBriefly(mutex_, spin_);
    if (--unfinished_ == 0) finished_.notify_all();
  });
}

void ReplyPool::WakeIfNeeded(std::unique_lock<std::mutex>& lock) {
  const bool needed = !tasks_.empty() && !spinning_;
  has_tasks_ = !tasks_.empty();
  lock.unlock();
  if (needed) posted_.notify_one();
}

void ReplyPool::Flush() {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return unfinished_ == 0; });
}

void ReplyPool::FlushUntil(std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  finished_.wait_until(lock, deadline, [&] { return unfinished_ == 0; });
}

void ReplyPool::Serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [&] { return !tasks_.empty(); })) {
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    WakeIfNeeded(lock);
    std::exchange(task, nullptr)();
    lock = LockBriefly(mutex_, spin_);
    if (--unfinished_ == 0) finished_.notify_all();
    if (!tasks_.empty() || std::exchange(spinning_, true)) continue;
    lock.unlock();
    SpinUntil([&] { return has_tasks_.load(); }, spin_);
    lock = LockBriefly(mutex_, spin_);
    spinning_ = false;
  }
}

}  // namespace rondo

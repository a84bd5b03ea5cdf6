#include "server/runtime/reply_pool.h"

#include <utility>

namespace rondo {

ReplyPool::ReplyPool(int threads) : threads_(threads) {
  for (std::jthread& thread : threads_)
    thread = std::jthread(std::bind_front(&ReplyPool::Serve, this));
}

void ReplyPool::Post(std::move_only_function<void()> task) {
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    ++unfinished_;
  }
  posted_.notify_one();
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
    std::move_only_function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    if (--unfinished_ == 0) finished_.notify_all();
  }
}

}  // namespace rondo

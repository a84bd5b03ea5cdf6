#include "server/runtime/preparer.h"

#include <system_error>
#include <utility>

namespace rondo {

Status Preparer::Start() try {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::jthread(std::bind_front(&Preparer::Serve, this));
  return {};
} catch (const std::system_error& error) {
  return Fail(Code::kResourceExhausted, "the server cannot start a thread: {}", error.what());
}

void Preparer::Post(std::move_only_function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  posted_.notify_one();
}

void Preparer::Serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [&] { return !tasks_.empty(); })) {
    std::move_only_function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
  }
}

}  // namespace rondo

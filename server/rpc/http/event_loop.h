// Threads that run tasks, and wait for sockets.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

namespace boost::asio {
class io_context;  // NOLINT(readability-identifier-naming)
}  // namespace boost::asio

namespace rondo::http {

// Any thread may call it. With one thread, tasks run in order. What has not run when it is
// destroyed is dropped.
class EventLoop {
 public:
  static constexpr std::chrono::milliseconds kTick{100};

  // Each thread calls `on_tick`, if there is one, that often.
  explicit EventLoop(int threads, const std::function<void()>& on_tick = nullptr);
  ~EventLoop();

  void Post(std::move_only_function<void()> task);
  boost::asio::io_context& context() { return *context_; }

 private:
  std::shared_ptr<boost::asio::io_context> context_;
  std::vector<std::jthread> threads_;
};

}  // namespace rondo::http

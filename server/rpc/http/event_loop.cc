#include "server/rpc/http/event_loop.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <csignal>
#include <utility>

namespace rondo::http {
namespace {

// OpenSSL's writes to a closed socket would raise it.
void BlockBrokenPipes() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

EventLoop::EventLoop(int threads, const std::function<void()>& on_tick)
    : context_(std::make_shared<boost::asio::io_context>(threads)) {
  threads_.reserve(threads);
  for (int index = 0; index < threads; ++index) {
    threads_.emplace_back([this, on_tick, busy = boost::asio::make_work_guard(*context_)] {
      BlockBrokenPipes();
      if (!on_tick) context_->run();
      for (; !context_->stopped(); on_tick()) context_->run_for(kTick);
    });
  }
}

EventLoop::~EventLoop() { context_->stop(); }

void EventLoop::Post(std::move_only_function<void()> task) {
  // The task may end the server's last connection before this call has returned.
  const std::shared_ptr<boost::asio::io_context> context = context_;  // NOLINT(performance-*)
  boost::asio::post(*context, std::move(task));
}

}  // namespace rondo::http

#include "server/threads.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <utility>

namespace rondo {

StopSignals::StopSignals(std::chrono::seconds patience) {
  std::signal(SIGXFSZ, SIG_IGN);  // A file past its limit is then an error like any other.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::thread([signals, patience, state = state_] {
    int received = 0;
    sigwait(&signals, &received);
    if (state->exchange(State::kStopping) == State::kStarting) std::_Exit(0);
    state->notify_all();
    std::this_thread::sleep_for(patience);
    spdlog::warn("--drain-seconds ran out, so any calls and connections that are left end now");
    std::_Exit(0);
  }).detach();
}

std::jthread Every(double seconds, std::function<void()> work) {
  if (seconds == 0) return {};
  const std::chrono::duration<double> pause(seconds);
  return std::jthread([pause, work = std::move(work)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    while (!stopped.wait_for(lock, stop, pause, [&] { return stop.stop_requested(); })) work();
  });
}

}  // namespace rondo

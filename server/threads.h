// The threads that wait for a signal, or for the clock.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

namespace rondo {

// Takes SIGTERM and SIGINT for all threads that start after it. Until the server listens there is
// nothing to finish, so a signal then ends the process at once. Later it ends the process after
// `patience`, whatever that still waits for: gRPC's own deadline does not hold for a frozen client.
class StopSignals {
 public:
  explicit StopSignals(std::chrono::seconds patience);

  // From now on a signal ends Wait.
  void BeginServing() { *state_ = State::kServing; }
  void Wait() const { state_->wait(State::kServing); }

 private:
  enum class State : uint8_t { kStarting, kServing, kStopping };

  std::shared_ptr<std::atomic<State>> state_ = std::make_shared<std::atomic<State>>();
};

// Calls `work` again and again with a pause before each call, until the result is destroyed. With
// no pause, never.
std::jthread Every(double seconds, std::function<void()> work);

}  // namespace rondo

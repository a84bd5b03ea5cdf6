// How long a thread's work may keep a device that it shares.
#pragma once

#include <chrono>
#include <utility>

namespace rondo {

// While one lives, work on its thread pauses soon after the turn's end, wherever it can. Without
// one the thread has its device to itself, and work pauses only between large windows.
class Turn {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Turn(Clock::time_point end) : outer_(std::exchange(end_, end)) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { end_ = outer_; }

  static Clock::time_point end() { return end_; }
  static bool IsLimited() { return end_ != Clock::time_point::max(); }
  static bool IsOver() { return IsLimited() && Clock::now() >= end_; }

 private:
  static inline thread_local Clock::time_point end_ = Clock::time_point::max();

  Clock::time_point outer_;
};

}  // namespace rondo

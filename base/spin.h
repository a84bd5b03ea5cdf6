// Waits for a moment without sleeping, since waking a thread takes tens of microseconds.
#pragma once

#include <hwy/cache_control.h>

#include <chrono>
#include <mutex>

namespace rondo {

// Returns whether `done` came true within that time.
bool SpinUntil(const auto& done, std::chrono::microseconds time) {
  constexpr int kLooksAtOnce = 16;
  if (done()) return true;
  if (time.count() == 0) return false;
  const auto end = std::chrono::steady_clock::now() + time;
  while (std::chrono::steady_clock::now() < end) {
    for (int look = 0; look < kLooksAtOnce; ++look) {
      hwy::Pause();
      if (done()) return true;
    }
  }
  return false;
}

// For a mutex that many threads take often, and hold for less time than one takes to wake.
inline std::unique_lock<std::mutex> LockBriefly(std::mutex& mutex, std::chrono::microseconds spin) {
  std::unique_lock lock(mutex, std::defer_lock);
  if (!SpinUntil([&] { return lock.try_lock(); }, spin)) lock.lock();
  return lock;
}

}  // namespace rondo

// Waits for a moment without sleeping, since waking a thread takes tens of microseconds.
#pragma once

#include <hwy/cache_control.h>

#include <chrono>

namespace rondo {

// Returns whether `done` came true within that time.
bool SpinUntil(const auto& done, std::chrono::microseconds time) {
  constexpr int kLooksAtOnce = 16;
  if (done()) return true;
  const auto end = std::chrono::steady_clock::now() + time;
  while (std::chrono::steady_clock::now() < end) {
    for (int look = 0; look < kLooksAtOnce; ++look) {
      hwy::Pause();
      if (done()) return true;
    }
  }
  return false;
}

}  // namespace rondo

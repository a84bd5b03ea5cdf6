// Lets a few threads at a time look for work for a moment, before they sleep.
#pragma once

#include <atomic>
#include <chrono>

#include "base/spin.h"
#include "kernels/cpu/processors.h"

namespace rondo::link {

inline int Processors() {
  static const int count = cpu::AvailableThreads();
  return count;
}

inline constexpr int kProcessorsPerSpinner = 8;

inline bool HostCanSpin() { return Processors() >= kProcessorsPerSpinner; }

// Any thread may call it.
class Spinners {
 public:
  // Returns whether `done` came true. Where enough others spin, it returns false at once.
  bool SpinUntil(const auto& done, std::chrono::microseconds time) {
    const bool result =
        ++spinning_ <= Processors() / kProcessorsPerSpinner && rondo::SpinUntil(done, time);
    --spinning_;
    return result;
  }

 private:
  std::atomic<int> spinning_ = 0;
};

}  // namespace rondo::link

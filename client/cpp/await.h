// Waits for a callback.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <utility>

#include "base/result.h"
#include "proto/link/spinners.h"

namespace rondo {

inline link::Spinners awaiting_spinners;

// Calls `start` with a callback, and returns what that is given. Where the answer comes through
// shared memory, it may well come sooner than a thread can wake.
template <typename T>
Result<T> Await(bool shared_memory, auto start) {
  constexpr std::chrono::microseconds kSpin(200);
  struct Answer {
    Result<T> result = std::unexpected(Error());
    std::atomic<int> given = 0;  // Of a type that the system can wait on.
  };
  const auto answer = std::make_shared<Answer>();
  start([answer](Result<T> result) {
    answer->result = std::move(result);
    answer->given = 1;
    answer->given.notify_one();
  });
  if (shared_memory) awaiting_spinners.SpinUntil([&] { return answer->given != 0; }, kSpin);
  answer->given.wait(0);
  return std::move(answer->result);
}

}  // namespace rondo

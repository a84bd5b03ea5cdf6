// Counts a load's replies.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>

#include "client/load/load.h"

namespace rondo::load {

using Clock = std::chrono::steady_clock;

// Any thread may call it. Each has a share of its own, unless there are very many.
class Tally {
 public:
  struct Counts {
    int64_t timely = 0, late = 0;  // One that has failed is late.
  };

  Tally(Clock::time_point began, Seconds limit) : began_(began), limit_(limit) {}

  void Add(Clock::time_point due, int64_t steps, Result<v1::Execution> served);

  Counts Count();
  // All of a report that follows from the replies.
  Report Read();

 private:
  struct alignas(64) Share {
    std::mutex mutex;  // Guards the rest.
    Counts counts;
    std::unique_ptr<Report> report;  // Null until it has a reply.
    Clock::time_point first_failure;
  };

  const Clock::time_point began_;
  const Seconds limit_;
  std::array<Share, 64> shares_;
};

}  // namespace rondo::load

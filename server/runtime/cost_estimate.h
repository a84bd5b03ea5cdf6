// How long a model's work takes on a device.
#pragma once

#include <chrono>

namespace rondo {

// By its last batches, of which the larger count for more. Work is in any one unit. Not
// thread-safe.
class CostEstimate {
 public:
  using Seconds = std::chrono::duration<double>;

  void Note(double work, Seconds took) {
    constexpr double kKept = 0.75;
    work_ = kKept * work_ + work;
    time_ = kKept * time_ + took;
  }

  // Zero before the first batch.
  Seconds Of(double work) const { return work_ > 0 ? time_ * work / work_ : Seconds(); }

 private:
  double work_ = 0;
  Seconds time_{};
};

}  // namespace rondo

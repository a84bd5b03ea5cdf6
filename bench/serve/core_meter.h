// How many cores a process uses.
#pragma once

#include <sys/types.h>

#include <chrono>

namespace rondo::bench {

class CoreMeter {
 public:
  explicit CoreMeter(pid_t process) : process_(process), used_(CpuSeconds()) {}

  // On average since it was made. Not a number where the system does not say.
  double Read() const;

 private:
  double CpuSeconds() const;

  pid_t process_;
  double used_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

}  // namespace rondo::bench

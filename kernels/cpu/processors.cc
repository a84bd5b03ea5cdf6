#include "kernels/cpu/processors.h"

#include <sched.h>

#include <algorithm>
#include <array>

#include "kernels/cpu/cgroup.h"

namespace rondo::cpu {

int AvailableThreads(const std::filesystem::path& root) {
  std::array<cpu_set_t, 8> mask{};  // Linux has at most 8,192 processors.
  sched_getaffinity(0, sizeof(mask), mask.data());
  const double allowed = CPU_COUNT_S(sizeof(mask), mask.data());
  // A thread beyond the quota would get all of them throttled.
  return std::max(static_cast<int>(std::min(allowed, CgroupQuota(root).value_or(allowed))), 1);
}

}  // namespace rondo::cpu

// A GPU as a back end. The cpu variant has this header too, and no GPU ever opens there.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>

#include "base/result.h"
#include "kernels/backend.h"

namespace rondo::cuda {

struct Plan;

enum class Kernels : uint8_t {
  kAuto,
  kPortable,  // Ours as other GPUs than Hopper plan them: no clusters, and no copy engine.
  kCudnn,
};

struct Options {
  int ordinal = 0;
  int64_t memory_limit = std::numeric_limits<int64_t>::max();
  int64_t arena_bytes = 16 << 20;  // Of pinned memory, for a fused step's rows.
  Kernels kernels = Kernels::kAuto;
  // Plans for no more than this many, as on a part of a GPU.
  int max_multiprocessors = std::numeric_limits<int>::max();
  // For tests and tuning: which of a workload's plans to run, where not the first.
  std::function<size_t(Pass, std::span<const Plan>)> choose_plan;
};

// How many GPUs there are, which is one at least, or why this build can use none.
Result<int> CountDevices();

// The back end belongs to the calling thread, which uses no other GPU. It is a cuda::Context.
Result<std::unique_ptr<Backend>> Open(const Options& options);

}  // namespace rondo::cuda

// The tiled kernel's plans for a workload, and their costs.
#pragma once

#include <vector>

#include "kernels/cuda/planner.h"

namespace rondo::cuda {

// Weights beyond so many bytes come from the GPU's memory in each turn, at this many bytes a cycle.
inline constexpr double kCachedWeightBytes = 40 << 20, kMemoryRate = 1500;

// None in f32, or on other GPUs than Hopper. Their cycles leave out an input product that comes
// before the kernel.
std::vector<Plan> TiledPlans(const Workload& work, const Capacity& capacity);

}  // namespace rondo::cuda

// The tiled kernel's plans for a workload, and their costs.
#pragma once

#include <vector>

#include "kernels/cuda/planner.h"

namespace rondo::cuda {

// None in f32, or on other GPUs than Hopper. Their cycles leave out an input product that comes
// before the kernel.
std::vector<Plan> TiledPlans(const Workload& work, const Capacity& capacity);

}  // namespace rondo::cuda

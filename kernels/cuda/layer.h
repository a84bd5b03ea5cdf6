// A layer that our own kernels serve: one product for all of a window's inputs, then the
// recurrence, or both in one kernel. Backward runs the recurrence first, and then large products
// for dx and the weights.
#pragma once

#include <memory>

#include "kernels/cuda/launcher.h"
#include "kernels/layer.h"

namespace rondo::cuda {

// The spec has no projection. The launcher outlives the layer.
std::unique_ptr<Layer> MakeLayer(Launcher& launcher, const LayerSpec& spec,
                                 const LayerWeights& weights);

}  // namespace rondo::cuda

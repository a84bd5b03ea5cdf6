// A layer whose products are in bytes, on the tiled kernel. It has no backward pass.
#pragma once

#include <memory>

#include "kernels/cuda/launcher.h"
#include "kernels/layer.h"

namespace rondo::cuda {

// Fails with kUnimplemented where that kernel cannot serve it. The launcher outlives the layer.
Result<std::unique_ptr<Layer>> MakeInt8Layer(Launcher& launcher, const LayerSpec& spec,
                                             const LayerWeights& weights);

}  // namespace rondo::cuda

// For a back end whose own thread packs a layer's weights, which takes long where they are many.
#pragma once

#include <memory>

#include "kernels/layer.h"
#include "kernels/resumable.h"

namespace rondo {

class LayerPacker {
 public:
  virtual ~LayerPacker() = default;

  // Backend::MakeLayer with pauses, as an operation of the back end. The weights and `made` outlive
  // it.
  virtual Resumable PackLayer(LayerSpec spec, const LayerWeights& weights,
                              std::unique_ptr<Layer>& made) = 0;
};

}  // namespace rondo

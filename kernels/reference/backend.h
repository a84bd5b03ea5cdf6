// The reference behind the interface of the other back ends, so that it passes the same tests.
#pragma once

#include <memory>

#include "kernels/cpu/backend.h"

namespace rondo::reference {

class Backend : public cpu::Backend {
 public:
  Backend() : cpu::Backend({}) {}

  Resumable PackLayer(LayerSpec spec, const LayerWeights& weights,
                      std::unique_ptr<Layer>& made) override;
  std::unique_ptr<FusedStep> MakeFusedStep(const FusedStep::Layers& layers) override;
};

}  // namespace rondo::reference

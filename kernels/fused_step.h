// A few steps of many sequences through a whole model, as one operation. Most chunks of live
// streams are that short, and then a GPU's time goes to launches and copies, not to arithmetic.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/host_arena.h"
#include "kernels/spec.h"
#include "kernels/step_arguments.h"

namespace rondo {

// It is of one back end, which outlives it. Calls are operations of that back end.
class FusedStep {
 public:
  // In f32: a linear layer if there is a weight, and then any activation.
  struct Dense {
    Extent extent;  // Outputs by inputs.
    std::span<const float> weight, bias;
    std::optional<Activation> activation;
  };

  struct Layers {
    std::vector<Dense> before;
    StackSpec spec;  // Of one direction.
    std::span<const LayerWeights> weights;
    std::vector<Dense> after;
  };

  virtual ~FusedStep() = default;

  // The most sequences that it takes.
  virtual int64_t max_batch() const = 0;
  // Host memory that it reads and writes in place. Any thread may call this.
  virtual HostArena& arena() = 0;
  // It either runs whole, or records a failure and changes nothing.
  virtual void Run(const StepArguments& arguments) = 0;
};

}  // namespace rondo

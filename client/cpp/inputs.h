// A call's tensors, named and shaped as proto/rondo/v1/rondo.proto says.
#pragma once

#include <optional>

#include "base/tensor.h"

namespace rondo {

struct Inputs {
  TensorView x;
  std::optional<TensorView> lengths, h0, c0;
  // The layout of x and y. Time first is the default, but a batch-first model needs one stated.
  bool batch_first = false, time_first = false;
};

// The loss's gradients at the outputs. Absent means zero.
struct OutputGradients {
  std::optional<TensorView> dy, dhn, dcn;
};

}  // namespace rondo

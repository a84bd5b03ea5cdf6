// What a FusedStep reads and writes. nvcc reads this header.
#pragma once

#include <cstdint>

#include "kernels/matrix.h"

namespace rondo {

// One step of one sequence.
struct alignas(16) StepRow {
  uint32_t x, y;     // Where its values begin, in elements.
  int32_t from, to;  // Its rows of the states. Within a step, none writes what another reads.
};

// A state that is wanted after the last step: each layer's h, and then each layer's c.
struct StepExport {
  int32_t row;
  uint32_t to;  // In floats.
};

// The lists are staged. So may x, y and the exported states be.
struct StepArguments {
  static constexpr int kMostSteps = 4;

  const StepRow* rows;     // Step after step.
  int counts[kMostSteps];  // Of each step. None is larger than the one before.
  // The first row of each, in any type that a model computes in.
  Matrix x, y;
  // The first layer's, in f32, and how many floats further on the next layer's are.
  Matrix h, c;
  int64_t layer_stride;

  const StepExport* exports;
  int export_count;
  float* exported;
};

}  // namespace rondo

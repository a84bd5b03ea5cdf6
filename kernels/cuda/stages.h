// The fused step's kernel, as the host launches it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/spec.h"
#include "kernels/step_arguments.h"

namespace rondo::cuda {

// A linear layer, or a recurrent one with both of its products in one.
struct Stage {
  static constexpr int kGrain = 32;  // Rows and depths are whole multiples of it.
  static constexpr int kLinear = -1;

  // [rows][depth], in f32 or for a recurrent layer in the precision. Such a layer's rows are
  // slotted as in weights.h, and its depth is the input, then h, then zeros.
  Matrix weights;
  const float* bias;  // [rows].
  int inputs, outputs;
  int layer;  // In the stack, or kLinear.
  bool activated;
  Activation activation;  // Of single elements.

  Matrix operand;  // Scratch memory: [sequence][depth], of the weights' type.
};

struct Stages {
  static constexpr int kMax = 12;
  static constexpr int kThreads = 256;
  static constexpr int kTileSequences = 32;  // A block takes them with Stage::kGrain rows.
  static constexpr int kFewRows = 16;
  static constexpr int kSharedBytes = 84 << 10;

  StepArguments step;
  StepRow* rows;          // Scratch memory for the step's, which lie on the host.
  StepRow few[kFewRows];  // The rows themselves, where there are no more.
  // Scratch memory for a step's y, which is otherwise written to the host value by value. Or empty.
  Matrix y;
  int layers;
  Cell cell;
  int count;
  Stage at[kMax];
};

// It takes Stages, on a cooperative grid of any size.
const void* StagesKernel(DType precision, Cell cell);

}  // namespace rondo::cuda

// The tiled kernel, as the host launches it. Only Hopper runs it.
#pragma once

#include <cuda.h>

#include "kernels/cuda/recurrence.h"
#include "kernels/cuda/tiling.h"
#include "kernels/matrix.h"

namespace rondo::cuda {

// A byte of 127 stands for the largest magnitude in its row, which is called the row's peak.
inline constexpr float kTopLevel = 127;

struct TiledDirection {
  // For the copy engine, in bytes. A box of the weights has a quad's units; see tiled_launch.cc.
  CUtensorMap x, operand, input_weights, recurrent_weights;

  Direction memory;  // With rows of the padded size, which begin at multiples of 16 bytes.
  // [2][sequence][operand_stride]. A turn reads one copy and writes the other. Forward, the first
  // holds the initial state. Or the tape's slots, where those are the operand.
  void* operands;
  float* between;  // [sequence][2][U]: what a reset-before GRU keeps between its phases.
  int* counters;   // [band][turn]: the warps that have finished a tile of it. Zero at first.

  // For int8.
  const float *input_peaks, *recurrent_peaks;  // Of the weights: [U][S].
  const float* x_peaks;                        // [token].
  float* h_peaks;  // [token], of the state before it. Zero stands for one or less.
};

struct TiledArguments {
  TiledDirection directions[2];
  Problem problem;
  Tiling tiling;
  int batch, steps, inputs;
  int operand_stride;      // In elements.
  const int32_t* offsets;  // As in PersistentArguments.
};

// It takes TiledArguments, on a grid of (blocks, directions) blocks that all run at once.
const void* TiledKernel(const Problem& problem, int tile);

// Turns each row of `from`, f32 or bf16, into bytes, and writes its peak, which is `least` at
// least. A row that is not finite has a peak of NaN. Rows are whole groups of 8, at multiples of 16
// bytes.
cudaError_t LaunchQuantize(const Matrix& from, float least, const Matrix& to, float* peaks,
                           cudaStream_t stream);

}  // namespace rondo::cuda

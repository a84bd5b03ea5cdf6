// A graph's product for all rows together, on the tensor cores. nvcc reads this header.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/dtype.h"
#include "graph/scalar.h"

namespace rondo::engine::cuda {

// Row i begins at data + rows[i] * stride, or without `rows` at data + i * stride.
struct Rows {
  float* data = nullptr;
  int64_t stride = 0;
  const int32_t* rows = nullptr;
};

struct ProductOperand {
  Rows memory;
  // The offsets along each axis. Without a table, they are all zero for the first two, and count
  // from zero for the terms.
  const int32_t *groups = nullptr, *places = nullptr, *terms = nullptr;
  int32_t depth = 0;
  bool in_fours = false;  // Whether each four terms are 16 aligned bytes.
};

struct ProductArguments {
  ProductOperand operands[2];
  // [groups, outputs, weight_stride]: each operand's terms, with zeros up to a multiple of four.
  const float* weights = nullptr;
  const float* bias = nullptr;
  Rows out;
  int32_t rows = 0, groups = 1, places = 1, outputs = 1, weight_stride = 0;
  graph::Op activation = graph::Op::kCopy;
  float parameter = 0;
};

// The sums and the depth that a block takes at a time.
struct ProductTile {
  int rows, columns, depth;
};

inline constexpr ProductTile kProductTiles[] = {
    {16, 8, 256}, {32, 32, 128}, {64, 64, 64}, {128, 64, 32}, {128, 128, 32}};

// A kernel for cudaLaunchKernelExC, whose only parameter is the arguments.
struct ProductKernel {
  static constexpr int kThreads = 256;

  const void* function = nullptr;
  int shared_bytes = 0;
};

// Its grid is [tiles of rows x places, each with every tile of outputs; groups].
ProductKernel ProductKernelFor(int tile, DType precision);

}  // namespace rondo::engine::cuda

// The values that tasks pass to each other, and their way to and from the host.
#pragma once

#include <cstdint>
#include <memory>

#include "base/tensor.h"
#include "graph/scalar.h"
#include "kernels/backend.h"
#include "kernels/resumable.h"

namespace rondo::engine {

// Contiguous floats or integers, whose memory goes with the last tensor that shows it.
struct DeviceTensor {
  static DeviceTensor Of(Buffer buffer);
  static DeviceTensor Allocate(Backend& backend, graph::Type type, int64_t size);

  // In 4-byte words.
  DeviceTensor Part(int64_t first, int64_t count) const {
    return {words.Columns(first, count), owner};
  }
  Matrix AsMatrix(int64_t columns) const {
    return {words.data, DType::kF32, columns == 0 ? 0 : words.columns / columns, columns};
  }

  Matrix words;  // One row.
  std::shared_ptr<void> owner;
};

// These are operations of the back end.

// Between two matrices of one size and without gaps, whatever their shapes.
void CopyWords(Backend& backend, const Matrix& from, const Matrix& to);

// The host's tensor may have any type of number. `held` is the other side's.
Resumable Upload(Backend& backend, TensorView from, graph::Type held, DeviceTensor& to);
Resumable Download(Backend& backend, DeviceTensor from, graph::Type held, Tensor& to);

}  // namespace rondo::engine

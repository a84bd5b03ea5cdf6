// What loading a model may take.
#pragma once

#include <cstdint>

namespace rondo {

struct LoadLimits {
  int64_t file_bytes = 0;  // Of a model's files.
  // On the host: for importing a graph, and for a call on ONNX Runtime.
  int64_t memory_bytes = 0;
  int threads = 1;  // Of ONNX Runtime.
};

}  // namespace rondo

// Fourier transforms, as products with tables that are computed in double precision.
#pragma once

#include <cstdint>

#include "server/loader/onnx/import/emitter.h"

namespace rondo::onnx::lowering {

struct Transform {
  int64_t length = 1;
  int64_t bins = 1;   // How many of the first outputs are wanted.
  int64_t parts = 2;  // 1 where only their real parts are.
  bool inverse = false;
};

// The greatest that is not above the square root. A long transform has a stage of that size.
int64_t Factor(int64_t length);

// Along the last axis but one. The last has the real parts, and any imaginary ones.
Value Transformed(Emitter& b, const Value& x, const Transform& t);

// A one-sided spectrum, with each bin doubled that stands for its mirror image too.
Value WithMirrors(Emitter& b, const Value& x, int64_t length);

}  // namespace rondo::onnx::lowering

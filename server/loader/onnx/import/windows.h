// The sliding windows that convolutions and pools share.
#pragma once

#include <cstdint>
#include <vector>

#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {

// Along one axis. Tap k of window i reads place i * stride + k * dilation - before.
struct Window {
  int64_t extent() const { return (taps - 1) * dilation + 1; }
  // Drops the first and last taps that never meet an axis of that size, and says how many of the
  // first. One tap is always left.
  int64_t Crop(int64_t size);

  int64_t count = 0, taps = 1, stride = 1, dilation = 1;
  int64_t before = 0, after = 0;  // The padding.
};

// From the attributes strides, dilations and pads, with no count yet.
std::vector<Window> DeclaredWindows(const Operation& op, const Shape& kernel);
// Those with auto_pad and ceil_mode too, over axes of those sizes.
std::vector<Window> SlidingWindows(const Operation& op, const Shape& sizes, const Shape& kernel);

// The sizes of the axes after the first two.
Shape SpatialSizes(const Value& x);

// Replaces each of the last axes by two, [count, taps]. The padding is `fill`.
Value Unfold(Emitter& b, Value x, const std::vector<Window>& windows, double fill);
// The axes of the taps in what Unfold gives, where the first count is axis `first`.
Axes TapAxes(int64_t first, const std::vector<Window>& windows);
Shape Counts(const std::vector<Window>& windows);

}  // namespace rondo::onnx::lowering

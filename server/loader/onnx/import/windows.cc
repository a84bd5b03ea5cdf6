#include "server/loader/onnx/import/windows.h"

#include <algorithm>

namespace rondo::onnx::lowering {
namespace {

Shape PerAxis(const Operation& op, std::string_view name, size_t count, int64_t least) {
  Shape values = op.Ints(name, Shape(count, least));
  if (values.size() != count) Reject("it has {} {}, and needs {}", values.size(), name, count);
  for (const int64_t value : values) Bounded(value, least, name);
  return values;
}

}  // namespace

int64_t Window::Crop(int64_t size) {
  const int64_t first =
      std::clamp<int64_t>(CeilDiv(before - (count - 1) * stride, dilation), 0, taps - 1);
  taps = std::clamp(CeilDiv(size + before, dilation), first + 1, taps) - first;
  before -= first * dilation;
  return first;
}

std::vector<Window> DeclaredWindows(const Operation& op, const Shape& kernel) {
  const size_t rank = kernel.size();
  const Shape strides = PerAxis(op, "strides", rank, 1),
              dilations = PerAxis(op, "dilations", rank, 1);
  const bool explicit_pads = op.Text("auto_pad", "NOTSET") == "NOTSET";
  const Shape pads = explicit_pads ? PerAxis(op, "pads", 2 * rank, 0) : Shape(2 * rank);
  std::vector<Window> windows;
  for (size_t axis = 0; axis < rank; ++axis) {
    windows.push_back({0, Bounded(kernel[axis], 1, "kernel's size"), strides[axis], dilations[axis],
                       pads[axis], pads[rank + axis]});
    Bounded(windows.back().extent(), 1, "dilated kernel's size");
  }
  return windows;
}

std::vector<Window> SlidingWindows(const Operation& op, const Shape& sizes, const Shape& kernel) {
  if (sizes.size() != kernel.size()) {
    Reject("its kernel {} does not fit axes of sizes {}", ShapeText(kernel), ShapeText(sizes));
  }
  std::vector<Window> windows = DeclaredWindows(op, kernel);
  const std::string_view padding = op.Text("auto_pad", "NOTSET");
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    Window& w = windows[axis];
    const int64_t size = sizes[axis];
    if (padding.starts_with("SAME")) {
      const int64_t total =
          std::max<int64_t>((CeilDiv(size, w.stride) - 1) * w.stride + w.extent() - size, 0);
      w.before = padding == "SAME_UPPER" ? total / 2 : total - total / 2;
      w.after = total - w.before;
    }
    const int64_t room = w.before + size + w.after - w.extent();
    w.count = FloorDiv(room, w.stride) + 1;
    // One more window may reach past the padding, if it begins before that.
    if (op.Int("ceil_mode", 0) != 0) {
      w.count = CeilDiv(room, w.stride) + 1;
      if ((w.count - 1) * w.stride >= size + w.before) --w.count;
    }
    if (w.count < 1) {
      Reject("its kernel {} is larger than its input's axes, {}, with their padding",
             ShapeText(kernel), ShapeText(sizes));
    }
  }
  return windows;
}

Shape SpatialSizes(const Value& x) { return SizesOf(x, AxisRange(2, x.rank())); }

Value Unfold(Emitter& b, Value x, const std::vector<Window>& windows, double fill) {
  const int64_t count = std::ssize(windows), first = x.rank() - count;
  for (int64_t index = 0; index < count; ++index) {
    const Window& w = windows[index];
    x = b.Extract(x, first + index, -w.before, (w.count - 1) * w.stride + w.extent(), fill);
  }
  for (int64_t index = count - 1; index >= 0; --index) {
    const Window& w = windows[index];
    x = b.Windows(x, first + index, w.count, w.stride, w.taps, w.dilation);
  }
  return x;
}

Axes TapAxes(int64_t first, const std::vector<Window>& windows) {
  Axes axes = AxisRange(0, std::ssize(windows));
  for (int64_t& axis : axes) axis = first + 2 * axis + 1;
  return axes;
}

Shape Counts(const std::vector<Window>& windows) {
  Shape counts;
  for (const Window& w : windows) counts.push_back(w.count);
  return counts;
}

}  // namespace rondo::onnx::lowering

// Changes of shape and layout, and padding.
#include <algorithm>
#include <limits>

#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

constexpr int64_t kAnyPadding = std::numeric_limits<int64_t>::min();

// A position that may count from the end, brought within those bounds.
int64_t Clamped(int64_t position, int64_t size, int64_t least, int64_t most) {
  return std::max(std::min(position < 0 ? position + size : position, most), least);
}

void ShapeOf(Operation& op) {
  const int64_t rank = op.input().rank();
  const Axes axes = AxisRange(Clamped(op.Int("start", 0), rank, 0, rank),
                              Clamped(op.Int("end", rank), rank, 0, rank));
  op.Give(op.b.Vector(SizesOf(op.input(), axes)), DType::kI64);
}

void Size(Operation& op) { op.Give(op.b.Integer(op.input().size()), DType::kI64); }

void Reshape(Operation& op) {
  const Value& x = op.input();
  Shape shape = op.ConstantShape(1);
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 0 && op.Int("allowzero", 0) == 0)
      shape[axis] = x.size(AxisIndex(axis, x.rank()));
  }
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    // An empty tensor keeps its other sizes, where an empty axis is kept too.
    const bool stays_empty = std::ranges::contains(shape, 0);
    int64_t rest = 1;
    for (const int64_t size : x.shape()) rest *= stays_empty ? std::max<int64_t>(size, 1) : size;
    for (const int64_t size : shape) rest /= std::max<int64_t>(size, 1);
    *open = rest;
  }
  op.Give(op.b.Reshape(x, shape));
}

void Flatten(Operation& op) {
  const Value& x = op.input();
  const int64_t axis = op.Int("axis", 1) == x.rank() ? x.rank() : op.Axis(1);
  op.Give(op.b.Reshape(x, {Elements(SizesOf(x, AxisRange(0, axis))),
                           Elements(SizesOf(x, AxisRange(axis, x.rank())))}));
}

void Squeeze(Operation& op) {
  const Value& x = op.input();
  const Axes axes = AxisIndices(op.List("axes", 1).value_or(Axes()), x.rank());
  Shape shape;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const bool goes = axes.empty() ? x.size(axis) == 1 : std::ranges::contains(axes, axis);
    if (!goes) shape.push_back(x.size(axis));
  }
  op.Give(op.b.Reshape(x, shape));
}

void Unsqueeze(Operation& op) {
  const Value& x = op.input();
  const Axes axes = op.List("axes", 1).value_or(Axes());
  Shape shape(x.rank() + axes.size(), -1);
  for (const int64_t axis : AxisIndices(axes, std::ssize(shape))) shape[axis] = 1;
  int64_t next = 0;
  for (int64_t& size : shape) size = size < 0 ? x.size(next++) : size;
  op.Give(op.b.Reshape(x, shape));
}

void Transpose(Operation& op) {
  Axes reversed = AxisRange(0, op.input().rank());
  std::ranges::reverse(reversed);
  op.Give(op.b.Permute(op.input(), op.Ints("perm", reversed)));
}

void Expand(Operation& op) {
  const Value& x = op.input();
  Shape shape = op.ConstantShape(1);
  shape = Joined({Shape(std::max<int64_t>(x.rank() - std::ssize(shape), 0), 1), shape});
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    int64_t& size = shape[shape.size() - x.rank() + axis];
    if (size == 1) size = x.size(axis);
  }
  op.Give(op.b.Broadcast(x, shape));
}

void Tile(Operation& op) {
  Value x = op.input();
  op.InputShaped(1, {x.rank()});
  const Shape repeats = op.ConstantInts(1);
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    Shape shape = x.shape();
    shape.insert(shape.begin() + axis, repeats[axis]);
    const Value copies = op.b.Broadcast(op.b.Unsqueeze(x, axis), shape);
    x = op.b.Regroup(copies, axis, 2, {repeats[axis] * x.size(axis)});
  }
  op.Give(x);
}

void Concat(Operation& op) {
  op.CheckSameType(0, op.inputs());
  std::vector<Value> parts;
  parts.reserve(op.inputs());
  for (int64_t index = 0; index < op.inputs(); ++index) parts.push_back(op.input(index));
  op.Give(op.b.Concat(parts, AxisIndex(op.Int("axis"), op.input().rank())));
}

void Split(Operation& op) {
  const int64_t axis = op.Axis(0), size = op.input().size(axis);
  Shape sizes = op.List("split", 1).value_or(Shape());
  const int64_t count = std::ssize(op.step.outputs), each = CeilDiv(size, count);
  if (sizes.empty()) {
    for (int64_t index = 0; index < count; ++index) {
      sizes.push_back(std::clamp<int64_t>(size - index * each, 0, each));
    }
  }
  int64_t first = 0;
  for (const int64_t part : sizes) {
    op.Give(op.b.Slice(op.input(), axis, first, part));
    first += part;
  }
  if (first != size) Reject("its parts have {} places in all, and its axis has {}", first, size);
}

void Slice(Operation& op) {
  Value x = op.input();
  const Shape starts = op.List("starts", 1).value_or(Shape());
  const Shape ends = op.List("ends", 2).value_or(Shape());
  const Axes axes =
      AxisIndices(op.List("axes", 3).value_or(AxisRange(0, std::ssize(starts))), x.rank());
  const Shape steps = op.List("steps", 4).value_or(Shape(starts.size(), 1));
  if (starts.size() != axes.size() || ends.size() != axes.size() || steps.size() != axes.size()) {
    Reject("its starts, ends, axes and steps differ in number");
  }
  for (size_t index = 0; index < axes.size(); ++index) {
    const int64_t size = x.size(axes[index]), step = std::clamp(steps[index], -size - 1, size + 1);
    if (step == 0) Reject("one of its steps is zero");
    const int64_t most = step > 0 ? size : size - 1;
    const int64_t first = Clamped(starts[index], size, 0, most);
    const int64_t end = Clamped(ends[index], size, step > 0 ? 0 : -1, most);
    const int64_t count = step > 0 ? CeilDiv(end - first, step) : CeilDiv(first - end, -step);
    x = op.b.Slice(x, axes[index], first, std::clamp<int64_t>(count, 0, size), step);
  }
  op.Give(x);
}

// The elements that stand at `count` places from `first` on, which lie outside the axis.
Value Margin(Emitter& b, std::string_view mode, const Value& x, int64_t axis, int64_t first,
             int64_t count) {
  const int64_t size = x.size(axis);
  if (size == 0 && count > 0) Reject("an empty axis cannot be padded with its own elements");
  Axes places = AxisRange(first, first + b.Reserve({count}));
  const int64_t period = mode == "wrap" ? size : std::max<int64_t>(2 * size - 2, 1);
  for (int64_t& place : places) {
    const int64_t phase = place - FloorDiv(place, period) * period;
    place = mode == "edge" ? std::clamp<int64_t>(place, 0, size - 1)
            : phase < size ? phase
                           : period - phase;
  }
  return b.Take(x, axis, b.Vector(places));
}

void Pad(Operation& op) {
  Emitter& b = op.b;
  Value x = op.input();
  const Shape pads = op.List("pads", 1).value_or(Shape());
  const Axes axes = AxisIndices(op.List("axes", 3).value_or(AxisRange(0, x.rank())), x.rank());
  if (pads.size() != 2 * axes.size())
    Reject("it has {} pads for {} axes", pads.size(), axes.size());
  const std::string_view mode = op.Text("mode", "constant");
  const bool filled = op.HasInput(2) && op.input(2).size() > 0;
  const Value fill = filled ? op.Scalar(2) : b.Number(x.type, op.Float("value", 0));
  for (size_t index = 0; index < axes.size(); ++index) {
    const int64_t axis = axes[index], size = x.size(axis);
    const int64_t before = Bounded(pads[index], kAnyPadding, "padding");
    const int64_t after = Bounded(pads[index + axes.size()], kAnyPadding, "padding");
    if (mode == "constant" || (before <= 0 && after <= 0)) {
      x = b.Extract(x, axis, -before, before + size + after, fill);
      continue;
    }
    const int64_t left = std::max<int64_t>(before, 0), right = std::max<int64_t>(after, 0);
    x = b.Slice(x, axis, left - before, size + before - left + after - right);
    x = b.Join(
        {Margin(b, mode, x, axis, -left, left), x, Margin(b, mode, x, axis, x.size(axis), right)},
        axis);
  }
  op.Give(x);
}

void CenterCropPad(Operation& op) {
  Value x = op.input();
  const Axes axes = AxisIndices(op.Ints("axes", AxisRange(0, x.rank())), x.rank());
  op.InputShaped(1, {std::ssize(axes)});
  const Shape sizes = op.ConstantInts(1);
  for (size_t index = 0; index < axes.size(); ++index) {
    const int64_t size = Bounded(sizes[index], 0, "size");
    x = op.b.Extract(x, axes[index], (x.size(axes[index]) - size) / 2, size);
  }
  op.Give(x);
}

void DepthToSpace(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.InputOf(0, 4);
  const int64_t block = Bounded(op.Int("blocksize"), 1, "blocksize");
  const int64_t depth = x.size(1) / (block * block);
  const Value tiles =
      op.Text("mode", "DCR") == "DCR"
          ? b.Permute(b.Regroup(x, 1, 1, {block, block, depth}), {0, 3, 4, 1, 5, 2})
          : b.Permute(b.Regroup(x, 1, 1, {depth, block, block}), {0, 1, 4, 2, 5, 3});
  op.Give(b.Regroup(tiles, 2, 4, {x.size(2) * block, x.size(3) * block}));
}

void SpaceToDepth(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.InputOf(0, 4);
  const int64_t block = Bounded(op.Int("blocksize"), 1, "blocksize");
  const Value tiles = b.Regroup(x, 2, 2, {x.size(2) / block, block, x.size(3) / block, block});
  const Axes order =
      op.Text("mode", "DCR") == "DCR" ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4};
  op.Give(b.Regroup(b.Permute(tiles, order), 1, 3, {x.size(1) * block * block}));
}

constexpr Rule kRules[] = {
    {"CenterCropPad", CenterCropPad, "axes", Inputs(1)},
    {"Concat", Concat, "axis"},
    {"DepthToSpace", DepthToSpace, "blocksize mode=DCR|CRD"},
    {"Expand", Expand, "", Inputs(1)},
    {"Flatten", Flatten, "axis"},
    {"Pad", Pad, "mode=constant|reflect|edge|wrap pads value", Inputs(1, 3)},
    {"Reshape", Reshape, "allowzero", Inputs(1)},
    {.name = "Shape", .lower = ShapeOf, .attributes = "start end", .shape_only = Inputs(0)},
    {.name = "Size", .lower = Size, .shape_only = Inputs(0)},
    {"Slice", Slice, "starts ends axes", Inputs(1, 2, 3, 4)},
    {"SpaceToDepth", SpaceToDepth, "blocksize mode=DCR|CRD"},
    {"Split", Split, "axis split num_outputs", Inputs(1)},
    {"Squeeze", Squeeze, "axes", Inputs(1)},
    {"Tile", Tile, "", Inputs(1)},
    {"Transpose", Transpose, "perm"},
    {"Unsqueeze", Unsqueeze, "axes", Inputs(1)},
};

}  // namespace

std::span<const Rule> LayoutRules() { return kRules; }

}  // namespace rondo::onnx::lowering

// Convolutions and pools.
#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "server/loader/onnx/causal/rule.h"
#include "server/loader/onnx/causal/windows.h"

namespace rondo::onnx::causal {
namespace {

// The settings of a node, for each axis after the first two.
struct Kernel {
  explicit Kernel(const Operation& op) : taps(op.Ints("kernel_shape")) {
    const Shape &x = op.input().shape, &weights = op.input(1).shape;
    if (weights.size() > 2) taps.assign(weights.begin() + 2, weights.end());
    strides = op.Ints("strides", Shape(taps.size(), 1));
    dilations = op.Ints("dilations", Shape(taps.size(), 1));
    const std::string_view automatic = op.Text("auto_pad", "NOTSET");
    pads.resize(2 * taps.size());
    if (automatic == "NOTSET") pads = op.Ints("pads", pads);
    Check(taps, x.size() - 2, 1);
    Check(strides, taps.size(), 1);
    Check(dilations, taps.size(), 1);
    Check(pads, 2 * taps.size(), 0);
    for (size_t axis = 0; automatic.starts_with("SAME") && axis < taps.size(); ++axis) {
      const int64_t last = (x[axis + 2] - 1) / strides[axis] * strides[axis];
      const int64_t total = std::max<int64_t>(last + reach(axis) + 1 - x[axis + 2], 0);
      pads[axis] = automatic == "SAME_UPPER" ? total / 2 : total - total / 2;
      pads[axis + taps.size()] = total - pads[axis];
    }
  }

  static void Check(const Shape& values, size_t count, int64_t least) {
    const auto fits = [&](int64_t value) { return value >= least && value < kEndless; };
    if (values.size() != count || !std::ranges::all_of(values, fits))
      Decline("has a kernel that does not fit its input");
  }

  // From its first tap to its last.
  int64_t reach(size_t axis) const { return (taps[axis] - 1) * dilations[axis]; }

  Shape taps, strides, dilations, pads;
};

// The kernel's axis of time, of a node that slides along it.
size_t CheckAlongTime(const Operation& op, const Kernel& kernel) {
  for (const Fact& weights : op.inputs | std::views::drop(1)) op.CheckFixed(weights);
  const size_t along = PlainTime(op.input()).axis - 2;
  if (kernel.strides[along] == 1) return along;
  Decline("has a stride along time, so its outputs have another rate");
}

// Runs the node with those pads, which leave it only the windows that lie within `padded`.
Fact Slide(Operation& op, const Fact& padded, int64_t reach, const Shape& pads) {
  Steps time = PlainTime(padded);
  const int64_t newest = time.newest;
  for (int64_t* place : {&time.extra, &time.newest, &time.known}) *place -= reach;
  op.inputs[0] = Places(op.writer, padded, newest - reach - time.width() + 1, newest);
  RemoveAttribute(op.node, "auto_pad");
  SetAttribute(op.node, "pads", pads);
  return AlongTime(op.writer, op.writer.Apply(op.node, op.inputs), time);
}

Fact Padded(Writer& writer, const Fact& x, int64_t front, int64_t back, double fill) {
  return PadBack(writer, PadFront(writer, x, front, writer.Number(x.type, fill)), back);
}

Facts Sliding(Operation& op) {
  const std::string& name = op.node.op_type();
  if (op.node.output_size() > 1 && !op.node.output(1).empty())
    Decline("gives places in the whole sequence");
  if (op.time() == nullptr || op.time()->axis < 2)
    return StepwiseBut(op, name == "Conv" ? Shape{1} : Shape());
  Kernel kernel(op);
  const size_t along = CheckAlongTime(op, kernel);
  const int64_t front = std::exchange(kernel.pads[along], 0);
  const int64_t back = std::exchange(kernel.pads[along + kernel.taps.size()], 0);
  if (name == "AveragePool" && op.Int("count_include_pad", 0) == 0 && front > 0)
    Decline("leaves its padding out of the average");
  const double fill = name == "MaxPool" ? -std::numeric_limits<double>::infinity() : 0;
  const Fact padded = Padded(op.writer, op.input(), front, back, fill);
  return {Slide(op, padded, kernel.reach(along), kernel.pads)};
}

// With a stride of 1, it is a convolution over full padding, whose own pads cut its result.
Facts ConvTranspose(Operation& op) {
  if (op.time() == nullptr || op.time()->axis < 2) return StepwiseBut(op, Shape{1});
  Kernel kernel(op);
  const size_t along = CheckAlongTime(op, kernel);
  Shape added = op.Ints("output_padding");
  added.resize(kernel.taps.size());
  if (op.Text("auto_pad", "").starts_with("SAME") || !op.Ints("output_shape").empty() ||
      added[along] != 0) {
    Decline("needs its pads alone to give its length");
  }
  const int64_t reach = kernel.reach(along);
  const int64_t front = std::exchange(kernel.pads[along], reach);
  const int64_t back = std::exchange(kernel.pads[along + kernel.taps.size()], reach);
  const Fact full = Slide(op, Padded(op.writer, op.input(), reach, reach, 0), reach, kernel.pads);
  return {Padded(op.writer, full, -front, -back, 0)};
}

constexpr Rule kRules[] = {{"AveragePool Conv LpPool MaxPool", Sliding},
                           {"ConvTranspose", ConvTranspose}};

}  // namespace

std::span<const Rule> SlidingRules() { return kRules; }

}  // namespace rondo::onnx::causal

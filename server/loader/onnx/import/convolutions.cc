// Convolutions, as products over windows.
#include <algorithm>

#include "server/loader/onnx/import/evaluator.h"
#include "server/loader/onnx/import/indexing.h"
#include "server/loader/onnx/import/windows.h"

namespace rondo::onnx::lowering {
namespace {

// Of x [batch, groups * channels, sizes...] and weights [groups, filters, channels, taps...]. It
// gives [batch, groups, filters, counts...].
Value Convolve(Emitter& b, const Value& x, Value weights, std::vector<Window> windows) {
  const int64_t groups = weights.size(0), filters = weights.size(1), channels = weights.size(2);
  Shape kernel = {1, groups, filters, channels};
  for (int64_t index = 0; index < std::ssize(windows); ++index) {
    Window& w = windows[index];
    const int64_t first = w.Crop(x.size(2 + index));
    weights = b.Slice(weights, 3 + index, first, w.taps);
    kernel = Joined({kernel, {1, w.taps}});
  }
  const Value patches = b.Regroup(Unfold(b, x, windows, 0), 1, 1, {groups, 1, channels});
  const Value sums =
      b.Contract(patches, b.Reshape(weights, kernel), Joined({{3}, TapAxes(4, windows)}));
  return b.Reshape(sums, Joined({{x.size(0), groups, filters}, Counts(windows)}));
}

// The weights, with their first axis split into the groups.
Value GroupedWeights(Operation& op, bool transposed) {
  op.CheckSameType(0, 3);
  const Value &x = op.InputFrom(0, 3), &weights = op.InputOf(1, x.rank());
  const int64_t groups = Bounded(op.Int("group", 1), 1, "group");
  if (weights.size(0) % groups != 0 ||
      x.size(1) != (transposed ? weights.size(0) : groups * weights.size(1))) {
    Reject("an input of shape {} does not fit its weights of shape {} in {} groups",
           ShapeText(x.shape()), ShapeText(weights.shape()), groups);
  }
  return op.b.Regroup(weights, 0, 1, {groups, weights.size(0) / groups});
}

// The bias takes the shape `sizes`, to be broadcast against y.
Value WithBias(Operation& op, const Value& y, const Shape& sizes) {
  if (!op.HasInput(2)) return y;
  return op.b.Plus(y, op.b.Reshape(op.InputShaped(2, {Elements(sizes)}), sizes));
}

void Conv(Operation& op) {
  const Value weights = GroupedWeights(op, false);
  const Value& x = op.input();
  const int64_t groups = weights.size(0), filters = weights.size(1);
  const Value y =
      Convolve(op.b, x, weights, SlidingWindows(op, SpatialSizes(x), SpatialSizes(op.input(1))));
  const Value biased = WithBias(op, y, Joined({{groups, filters}, Shape(x.rank() - 2, 1)}));
  op.Give(op.b.Regroup(biased, 1, 2, {groups * filters}));
}

void CausalConvWithState(Operation& op) {
  Emitter& b = op.b;
  const Value &x = op.InputOf(0, 3), &weights = op.InputOf(1, 3);
  const int64_t channels = x.size(1), steps = x.size(2);
  const Window window{steps, Bounded(weights.size(2), 1, "kernel's size"), 1,
                      Bounded(op.Int("dilation", 1), 1, "dilation")};
  const Shape kept = {x.size(0), channels, window.extent() - 1};
  const Value all =
      b.Join({op.HasInput(3) ? op.InputShaped(3, kept) : b.Full(kept, x.type, 0), x}, 2);
  const Value filters = b.Unsqueeze(op.InputShaped(1, {channels, 1, window.taps}), 1);
  const Value y =
      steps == 0 ? x
                 : b.At(WithBias(op, Convolve(b, all, filters, {window}), {channels, 1, 1}), 2, 0);
  op.Give(op.Text("activation", "none") == "none" ? y : b.Times(y, b.Apply(Op::kSigmoid, y)));
  op.Give(b.Slice(all, 2, steps, kept[2]));
}

// Input i meets output i * stride + k * dilation - before, of which there are `count`.
std::vector<Window> TransposedWindows(const Operation& op) {
  const Shape sizes = SpatialSizes(op.input());
  std::vector<Window> windows = DeclaredWindows(op, SpatialSizes(op.input(1)));
  const Shape extra = op.Ints("output_padding", Shape(sizes.size())),
              wanted = op.Ints("output_shape");
  if (extra.size() != sizes.size() || (!wanted.empty() && wanted.size() < sizes.size())) {
    Reject("its output_padding and output_shape need {} sizes", sizes.size());
  }
  const std::string_view padding = op.Text("auto_pad", "NOTSET");
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    Window& w = windows[axis];
    const int64_t full =
        (sizes[axis] - 1) * w.stride + w.extent() + Bounded(extra[axis], 0, "output_padding");
    w.count = full - w.before - w.after;
    if (!wanted.empty() || padding.starts_with("SAME")) {
      w.count = wanted.empty() ? std::min(sizes[axis] * w.stride, full)
                               : wanted[wanted.size() - sizes.size() + axis];
      const int64_t total = std::max<int64_t>(full - Bounded(w.count, 1, "output's size"), 0);
      w.before = padding == "SAME_UPPER" ? total / 2 : total - total / 2;
    }
    Bounded(w.count, 1, "output's size");
  }
  return windows;
}

// Replaces an axis of taps by [phases, taps]: for each output's place modulo the stride, the taps
// that reach it, in the order of the inputs that they meet. Gives the windows of those inputs.
Window SplitPhases(Emitter& b, Value& weights, int64_t axis, Window w) {
  if (w.stride > 1 && w.dilation > 1) {
    weights = b.Extract(b.Unsqueeze(weights, axis + 1), axis + 1, 0, w.dilation);
    weights = b.Slice(b.Regroup(weights, axis, 2, {w.taps * w.dilation}), axis, 0, w.extent());
    w = {w.count, w.extent(), w.stride, 1, w.before};
  }
  const int64_t taps = CeilDiv(w.taps, w.stride), first = w.before / w.stride;
  weights = b.Regroup(b.Extract(weights, axis, 0, taps * w.stride), axis, 1, {taps, w.stride});
  weights = b.MoveAxis(b.Reverse(weights, axis), axis, axis + 1);
  return {CeilDiv(w.before + w.count, w.stride) - first, taps, 1, w.dilation,
          (taps - 1) * w.dilation - first};
}

// The outputs of one phase are a plain convolution of the input, with no zeros put into it. All
// phases are filters of one such convolution, and a change of layout interleaves them.
void ConvTranspose(Operation& op) {
  Emitter& b = op.b;
  Value weights = GroupedWeights(op, true);
  const std::vector<Window> outer = TransposedWindows(op);
  const int64_t rank = std::ssize(outer), groups = weights.size(0), filters = weights.size(2);
  std::vector<Window> inner;
  Shape strides;
  Axes phase_axes, interleaved = {0, 1, 2 + rank};
  for (int64_t index = 0; index < rank; ++index) {
    inner.push_back(SplitPhases(b, weights, 3 + 2 * index, outer[index]));
    strides.push_back(outer[index].stride);
    phase_axes.push_back(3 + 2 * index);
    interleaved = Joined({interleaved, {3 + rank + index, 2 + index}});
  }
  weights = b.Permute(weights, Joined({{0}, phase_axes, {2, 1}, TapAxes(3, inner)}));
  weights = b.Regroup(weights, 1, rank + 1, {Elements(strides) * filters});
  Value y = b.Regroup(Convolve(b, op.input(), weights, inner), 2, 1, Joined({strides, {filters}}));
  y = b.Permute(WithBias(op, y, Joined({{groups}, Shape(rank, 1), {filters}, Shape(rank, 1)})),
                interleaved);
  for (int64_t index = 0; index < rank; ++index) {
    const Window& w = outer[index];
    y = b.Regroup(y, 3 + index, 2, {inner[index].count * w.stride});
    y = b.Slice(y, 3 + index, w.before % w.stride, w.count);
  }
  op.Give(b.Regroup(y, 1, 2, {groups * filters}));
}

// Adds each column to the places that its window would have read.
void Col2Im(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.InputOf(0, 3);
  const Shape image = op.ConstantShape(1), block = op.ConstantShape(2);
  const int64_t size = b.Reserve(image);
  const std::vector<Window> windows = SlidingWindows(op, image, block);
  // The padding gets a place of its own, after the image.
  const Value read = Unfold(b, b.Reshape(b.Iota(size), image), windows, static_cast<double>(size));
  const Axes taps = TapAxes(0, windows), counts = TapAxes(-1, windows);
  const Value places = b.Reshape(b.Permute(read, Joined({taps, counts})), {1, read.size()});
  const int64_t channels = x.size(1) / Elements(block), planes = x.size(0) * channels;
  const Value columns = b.MoveAxis(b.Reshape(x, {1, planes, read.size()}), 1, 2);
  const Value sums =
      ScatterRows(b, b.Full({1, size + 1, planes}, x.type, 0), places, columns, Reduction::kSum);
  op.GiveWrapped(b.Reshape(b.MoveAxis(b.Slice(sums, 1, 0, size), 1, 2),
                           Joined({{x.size(0), channels}, image})));
}

constexpr Rule kRules[] = {
    {"CausalConvWithState", CausalConvWithState, "activation=none|silu|swish dilation"},
    {"Col2Im", Col2Im, "dilations pads strides", Inputs(1, 2)},
    {"Conv", Conv,
     "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group kernel_shape pads strides"},
    {"ConvTranspose", ConvTranspose,
     "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group kernel_shape output_padding "
     "output_shape pads strides"},
};

}  // namespace

std::span<const Rule> ConvolutionRules() { return kRules; }

}  // namespace rondo::onnx::lowering

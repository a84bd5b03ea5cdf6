// Pools.
#include <algorithm>
#include <utility>

#include "server/loader/onnx/import/evaluator.h"
#include "server/loader/onnx/import/indexing.h"
#include "server/loader/onnx/import/windows.h"

namespace rondo::onnx::lowering {
namespace {

// The windows of a pool's input.
struct Pool {
  Pool(Operation& op, double fill)
      : b(op.b),
        x(op.InputFrom(0, 3)),
        windows(SlidingWindows(op, SpatialSizes(x), op.Ints("kernel_shape"))),
        cropped(windows),
        taps(TapAxes(2, windows)) {
    for (int64_t index = 0; index < std::ssize(cropped); ++index)
      cropped[index].Crop(x.size(2 + index));
    patches = Unfold(b, x, cropped, fill);
  }

  // With the axes of the result.
  Value Reduce(Reduction reduction, const Value& terms) const {
    return b.Reshape(b.Reduce(reduction, terms, taps),
                     Joined({{x.size(0), x.size(1)}, Counts(windows)}));
  }

  Emitter& b;
  const Value& x;
  std::vector<Window> windows, cropped;
  Axes taps;
  Value patches;
};

// For each window, how many of its taps lie from `first` up to `end`.
Value TapsWithin(Emitter& b, const Window& w, int64_t first, int64_t end) {
  std::vector<float> counts(b.Reserve({w.count}));
  for (int64_t index = 0; index < w.count; ++index) {
    const auto below = [&](int64_t place) {
      return std::clamp<int64_t>(CeilDiv(place + w.before - index * w.stride, w.dilation), 0,
                                 w.taps);
    };
    counts[index] = static_cast<float>(below(end) - below(first));
  }
  const bool same = std::ranges::count(counts, counts[0]) == w.count;
  return same ? b.Float(counts[0]) : b.Vector(std::move(counts));
}

void AveragePool(Operation& op) {
  Emitter& b = op.b;
  const Pool pool(op, 0);
  const bool padded = op.Int("count_include_pad", 0) != 0;
  Value terms = b.Float(1);
  for (int64_t index = 0, rank = std::ssize(pool.windows); index < rank; ++index) {
    const Window& w = pool.windows[index];
    const Value along =
        TapsWithin(b, w, padded ? -w.before : 0, pool.x.size(2 + index) + (padded ? w.after : 0));
    terms = b.Times(terms, b.Trailing(along, rank - 1 - index));
  }
  op.Give(b.Over(pool.Reduce(Reduction::kSum, pool.patches), terms));
}

double NormOf(const Operation& op) { return static_cast<double>(Bounded(op.Int("p", 2), 1, "p")); }

// The choice stops the root's infinite gradient at zero.
Value RootOf(Operation& op, const Value& sum) {
  return op.b.Power(op.b.Where(op.b.Equal(sum, 0.0), 0.0, sum), 1 / NormOf(op));
}

void LpPool(Operation& op) {
  Emitter& b = op.b;
  const Pool pool(op, 0);
  const Value powers = b.Power(b.Apply(Op::kAbs, pool.patches), NormOf(op));
  op.Give(RootOf(op, pool.Reduce(Reduction::kSum, powers)));
}

// Of each window's greatest element, in the flat input.
Value PlacesOfMaxima(const Pool& pool, bool column_major) {
  Emitter& b = pool.b;
  const Shape sizes = SpatialSizes(pool.x);
  const int64_t rank = std::ssize(sizes), planes = pool.x.size(0) * pool.x.size(1);
  Value tap = pool.Reduce(Reduction::kArgMax, pool.patches);
  Value places = b.Times(b.Iota(planes, rank), b.Integer(Elements(sizes)));
  places = b.Regroup(places, 0, 1, {pool.x.size(0), pool.x.size(1)});
  for (int64_t index = rank - 1; index >= 0; --index) {
    const Window& w = pool.cropped[index];
    const Value start = b.Minus(b.Times(b.Iota(w.count, rank - 1 - index), b.Integer(w.stride)),
                                b.Integer(w.before));
    const Value within =
        b.Times(b.Apply(Op::kRemainder, tap, b.Integer(w.taps)), b.Integer(w.dilation));
    const Axes faster = column_major ? AxisRange(2, 2 + index) : AxisRange(3 + index, 2 + rank);
    places = b.Plus(places,
                    b.Times(b.Plus(start, within), b.Integer(Elements(SizesOf(pool.x, faster)))));
    tap = b.Over(tap, b.Integer(w.taps));
  }
  return places;
}

void MaxPool(Operation& op) {
  const Pool pool(op, -kInfinity);
  op.Give(pool.Reduce(Reduction::kMax, pool.patches));
  if (op.Wants(1)) op.Give(PlacesOfMaxima(pool, op.Int("storage_order", 0) != 0), DType::kI64);
}

void MaxUnpool(Operation& op) {
  Emitter& b = op.b;
  const Shape kernel = op.Ints("kernel_shape");
  const Value& x = op.InputOf(0, 2 + std::ssize(kernel));
  Shape shape = {x.size(0), x.size(1)};
  for (const Window& w : DeclaredWindows(op, kernel)) {
    shape.push_back((x.size(std::ssize(shape)) - 1) * w.stride + w.taps - w.before - w.after);
  }
  if (op.HasInput(2)) shape = op.ConstantShape(2);
  const Value zeros = b.Full(shape, x.type, 0);
  const Value places =
      b.Within(b.Reshape(op.InputShaped(1, x.shape()), {1, x.size()}), zeros.size() - 1);
  const Value y = ScatterRows(b, b.Reshape(zeros, {1, zeros.size(), 1}), places,
                              b.Reshape(x, {1, x.size(), 1}), std::nullopt);
  op.Give(b.Reshape(y, shape));
}

Axes SpatialAxes(const Operation& op) { return AxisRange(2, op.InputFrom(0, 2).rank()); }

void GlobalAveragePool(Operation& op) { op.Give(op.b.Mean(op.input(), SpatialAxes(op))); }

void GlobalLpPool(Operation& op) {
  Emitter& b = op.b;
  const Value powers = b.Power(b.Apply(Op::kAbs, op.input()), NormOf(op));
  op.Give(RootOf(op, b.Total(powers, SpatialAxes(op))));
}

void GlobalMaxPool(Operation& op) {
  op.Give(op.b.Reduce(Reduction::kMax, op.input(), SpatialAxes(op)));
}

constexpr Rule kRules[] = {
    {"AveragePool", AveragePool,
     "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode count_include_pad dilations "
     "kernel_shape pads strides"},
    {"GlobalAveragePool", GlobalAveragePool},
    {"GlobalLpPool", GlobalLpPool, "p"},
    {"GlobalMaxPool", GlobalMaxPool},
    {"LpPool", LpPool,
     "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode dilations kernel_shape p pads strides"},
    {"MaxPool", MaxPool,
     "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode dilations kernel_shape pads "
     "storage_order strides"},
    {"MaxUnpool", MaxUnpool, "kernel_shape pads strides", Inputs(2)},
};

}  // namespace

std::span<const Rule> PoolingRules() { return kRules; }

}  // namespace rondo::onnx::lowering

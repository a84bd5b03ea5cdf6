// Operators that pick elements by their indices.
#include "server/loader/onnx/import/indexing.h"

#include <algorithm>

#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

// Replaces the first `count` axes by one.
Value MergeLeading(Emitter& b, const Value& x, int64_t count) {
  return b.Regroup(x, 0, count, {Elements(SizesOf(x, AxisRange(0, count)))});
}

void Gather(Operation& op) { op.Give(op.b.Take(op.input(), op.Axis(0), op.input(1))); }

void GatherElements(Operation& op) {
  const Value& x = op.input();
  const Value places = ElementPlaces(op.b, x.shape(), op.input(1), op.Axis(0));
  op.Give(op.b.Take(MergeLeading(op.b, x, x.rank()), 0, places));
}

void GatherNd(Operation& op) {
  const Value &x = op.input(), &indices = op.InputFrom(1, 1);
  const int64_t batch = AxisIndex(op.Int("batch_dims", 0), indices.rank());
  const Value places = TuplePlaces(op.b, x.shape(), indices, batch);
  op.Give(op.b.Take(MergeLeading(op.b, x, batch + indices.shape().back()), 0, places));
}

void Compress(Operation& op) {
  const std::vector<float> kept = op.ConstantFloats(1);
  Axes places;
  for (int64_t index = 0; index < std::ssize(kept); ++index) {
    if (kept[index] != 0) places.push_back(index);
  }
  const Value x = op.Has("axis") ? op.input() : MergeLeading(op.b, op.input(), op.input().rank());
  op.Give(op.b.Take(x, op.Has("axis") ? op.Axis(0) : 0, op.b.Vector(places)));
}

void OneHot(Operation& op) {
  Emitter& b = op.b;
  const Value indices = b.Convert(op.array(0), DType::kI64);
  const Value depth = b.Convert({op.Scalar(1), op.type(1)}, DType::kI64);
  const Value values = b.Reshape(op.input(2), {2});
  const int64_t axis = AxisIndex(op.Int("axis", -1), indices.rank() + 1);
  const Value places = b.Where(b.Less(indices, 0.0), b.Plus(indices, depth), indices);
  const Value hot =
      b.Equal(b.Unsqueeze(places, axis), b.Iota(b.ReadIntegers(depth)[0], indices.rank() - axis));
  op.Give(b.Where(hot, b.At(values, 0, 1), b.At(values, 0, 0)), op.type(2));
}

void ReverseSequence(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.InputFrom(0, 2);
  const int64_t time = AxisIndices({op.Int("time_axis", 0), op.Int("batch_axis", 1)}, 2)[0];
  const int64_t steps = x.size(time), batch = x.size(1 - time);
  const Value lengths = b.Within(op.InputShaped(1, {batch}), steps);
  if (b.IsConstant(lengths) && std::ranges::count(b.ReadIntegers(lengths), steps) == batch) {
    return op.Give(b.Reverse(x, time));
  }
  const Value step = b.Iota(steps, 1);
  const Value source = b.Where(b.Less(step, lengths), b.Minus(b.Minus(lengths, 1.0), step), step);
  const Value places = ElementPlaces(b, {x.size(0), x.size(1)}, b.MoveAxis(source, 0, time), time);
  op.Give(b.Take(MergeLeading(b, x, 2), 0, places));
}

void Trilu(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.InputFrom(0, 2);
  const Value diagonals = b.Minus(b.Iota(x.size(x.rank() - 1)), b.Iota(x.size(x.rank() - 2), 1));
  const Value k = op.HasInput(1) ? op.Scalar(1) : b.Integer(0);
  op.Give(b.Where(op.Int("upper", 1) != 0 ? b.Less(diagonals, k) : b.Less(k, diagonals), 0.0, x));
}

// Each pass finds the best element that is not yet taken, and the first among equals.
void TopK(Operation& op) {
  Emitter& b = op.b;
  const int64_t axis = op.Axis(-1), size = op.input().size(axis), rank = op.input().rank();
  const int64_t k = op.HasInput(1) ? op.ConstantInt(1) : op.Int("k");
  if (k < 0 || k > size) Reject("its k is {}, and its axis has {} places", k, size);
  const bool largest = op.Int("largest", 1) != 0;
  const Value x = b.Where(b.Equal(op.input(), op.input()), op.input(), kInfinity);
  const Value places = b.Iota(size, rank - 1 - axis);
  const auto pick = [&](std::span<const Value> carried, std::span<const Value> /*slices*/) {
    const Value& left = carried[0];
    const Value best = b.Reduce(largest ? Reduction::kMax : Reduction::kMin,
                                b.Where(left, x, largest ? -kInfinity : kInfinity), Axes{axis});
    const Value place = b.Reduce(Reduction::kArgMax, b.Times(left, b.Equal(x, best)), Axes{axis});
    return std::vector{b.Minus(left, b.Equal(places, place)), b.At(place, axis, 0)};
  };
  const std::vector<Value> all = {b.Full(x.shape(), Type::kFloat, 1)};
  const Value indices = b.MoveAxis(b.Repeat(k, all, {}, pick)[1], 0, axis);
  op.Give(b.Take(MergeLeading(b, op.input(), rank), 0, ElementPlaces(b, x.shape(), indices, axis)));
  op.Give(indices, DType::kI64);
}

constexpr Rule kRules[] = {
    {"Compress", Compress, "axis", Inputs(1)},
    {"Gather", Gather, "axis"},
    {"GatherElements", GatherElements, "axis"},
    {"GatherND", GatherNd, "batch_dims"},
    {"OneHot", OneHot, "axis", Inputs(1)},
    {"ReverseSequence", ReverseSequence, "batch_axis time_axis"},
    {"TopK", TopK, "axis k largest sorted", Inputs(1)},
    {"Trilu", Trilu, "upper"},
};

[[noreturn]] void RejectIndices(const Shape& shape, const Value& indices) {
  Reject("indices of shape {} do not fit a tensor of shape {}", ShapeText(indices.shape()),
         ShapeText(shape));
}

}  // namespace

Value ElementPlaces(Emitter& b, const Shape& shape, const Value& indices, int64_t axis) {
  const int64_t rank = std::ssize(shape);
  if (indices.rank() != rank) RejectIndices(shape, indices);
  Value base = b.Integer(0), along;
  int64_t stride = 1;
  for (int64_t at = rank - 1; at >= 0; stride *= shape[at--]) {
    const auto factor = static_cast<double>(stride);
    if (at == axis) {
      along = b.Scaled(b.Apply(Op::kIndex, indices, b.Integer(shape[at])), factor);
    } else if (indices.size(at) > shape[at]) {
      RejectIndices(shape, indices);
    } else {
      base = b.Plus(base, b.Scaled(b.Iota(indices.size(at), rank - 1 - at), factor));
    }
  }
  return base.size() == 1 ? along : b.Plus(along, base);
}

Value TuplePlaces(Emitter& b, const Shape& shape, const Value& indices, int64_t batch) {
  const int64_t last = indices.rank() - 1, end = batch + indices.size(last);
  const Shape batches = SizesOf(indices, AxisRange(0, batch));
  if (end > std::ssize(shape) || !std::equal(batches.begin(), batches.end(), shape.begin())) {
    RejectIndices(shape, indices);
  }
  Value places = b.Trailing(b.Reshape(b.Iota(Elements(batches)), batches), last - batch);
  for (int64_t axis = batch; axis < end; ++axis) {
    const Value size = b.Integer(shape[axis]);
    places =
        b.Plus(b.Times(places, size), b.Apply(Op::kIndex, b.At(indices, last, axis - batch), size));
  }
  return b.Broadcast(places, SizesOf(indices, AxisRange(0, last)));
}

std::span<const Rule> IndexingRules() { return kRules; }

}  // namespace rondo::onnx::lowering

// Operators that put elements at indices. A graph has no such node, so each element of the
// result looks for its updates.
#include <algorithm>
#include <utility>

#include "server/loader/onnx/import/evaluator.h"
#include "server/loader/onnx/import/indexing.h"

namespace rondo::onnx::lowering {
namespace {

// The operation of two operands that a reduction repeats, and the operand that changes nothing.
std::pair<Op, double> PartsOf(Reduction reduction) {
  if (reduction == Reduction::kSum) return {Op::kAdd, 0};
  if (reduction == Reduction::kProduct) return {Op::kMul, 1};
  return reduction == Reduction::kMax ? std::pair(Op::kMax, -kInfinity)
                                      : std::pair(Op::kMin, kInfinity);
}

// Of data [rows, width] and updates [count, width].
Value ReplaceKnownRows(Emitter& b, const Value& data, const Axes& places, const Value& updates) {
  const int64_t rows = data.size(0);
  Axes sources = AxisRange(0, b.Reserve({rows}));
  for (int64_t index = 0; index < std::ssize(places); ++index)
    sources[places[index]] = rows + index;
  return b.Take(b.Join({data, updates}, 0), 0, b.Vector(std::move(sources)));
}

// Likewise. Each row gets a list of its updates, which is filled up with a row that changes
// nothing.
Value CombineKnownRows(Emitter& b, const Value& data, const Axes& places, const Value& updates,
                       Reduction reduction) {
  const int64_t rows = data.size(0), count = std::ssize(places);
  Shape lengths(b.Reserve({rows}));
  int64_t longest = 0;
  for (const int64_t place : places) longest = std::max(longest, ++lengths[place]);
  Axes lists(b.Reserve({rows, longest}), count);
  for (int64_t index = count - 1; index >= 0; --index) {
    lists[places[index] * longest + --lengths[places[index]]] = index;
  }
  const auto [combine, neutral] = PartsOf(reduction);
  const Value listed = b.Take(b.Extract(updates, 0, 0, count + 1, neutral), 0,
                              b.Integers({rows, longest}, std::move(lists)));
  return b.Apply(combine, data, b.At(b.Reduce(reduction, listed, Axes{1}), 1, 0));
}

// As ScatterRows. It compares every row with every place.
Value ScatterUnknownRows(Emitter& b, const Value& data, const Value& places, const Value& updates,
                         Combination combination) {
  const int64_t batch = data.size(0), count = places.size(1);
  const Value hits = b.Equal(b.Unsqueeze(places, 1), b.Iota(data.size(1), 1));
  if (combination) {
    const auto [combine, neutral] = PartsOf(*combination);
    const Value terms = b.Where(b.Trailing(hits, 1), b.Unsqueeze(updates, 1), neutral);
    return b.Apply(combine, data, b.At(b.Reduce(*combination, terms, Axes{2}), 2, 0));
  }
  if (count == 1) return b.Where(hits, updates, data);
  const Value numbers = b.Reshape(b.Iota(batch * count), {batch, 1, count});
  const Value last = b.Reduce(Reduction::kMax, b.Where(hits, numbers, -1.0), Axes{2});
  const Value chosen = b.Take(b.Regroup(updates, 0, 2, {batch * count}), 0, b.At(last, 2, 0));
  return b.Where(b.Less(last, 0.0), data, chosen);
}

Combination CombinationOf(const Operation& op) {
  const std::string_view name = op.Text("reduction", "none");
  if (name == "add" || name == "mean") return Reduction::kSum;
  if (name == "mul") return Reduction::kProduct;
  if (name == "max") return Reduction::kMax;
  return name == "min" ? Combination(Reduction::kMin) : std::nullopt;
}

// ScatterRows with the node's reduction and type.
Value Scattered(Operation& op, const Value& data, const Value& places, const Value& updates) {
  Emitter& b = op.b;
  const Combination combination = CombinationOf(op);
  const Value result = ScatterRows(b, data, places, updates, combination);
  if (op.Text("reduction", "") == "mean") {
    const auto ones = [&](const Value& x) { return b.Full({x.size(0), x.size(1), 1}, x.type, 1); };
    const Value terms = ScatterRows(b, ones(data), places, ones(updates), combination);
    if (result.type == Type::kFloat) return b.Over(result, terms);
    // Integers are rounded down.
    return b.Over(b.Where(b.Less(result, 0.0), b.Plus(b.Minus(result, terms), 1.0), result), terms);
  }
  if (combination == Reduction::kSum && op.type() == DType::kBool)
    return b.Binary(Op::kMin, result, 1.0);
  return combination ? b.Wrap(result, op.type()) : result;
}

// With places among the first `indexed` axes of the first input, and the updates in the third.
void ScatterFlat(Operation& op, const Value& places, int64_t indexed) {
  Emitter& b = op.b;
  const Value& x = op.input();
  const Shape row = SizesOf(x, AxisRange(indexed, x.rank()));
  const Value& updates = op.InputShaped(2, Joined({places.shape(), row}));
  const int64_t rows = Elements(SizesOf(x, AxisRange(0, indexed))), width = Elements(row);
  const Value result =
      Scattered(op, b.Reshape(x, {1, rows, width}), b.Reshape(places, {1, places.size()}),
                b.Reshape(updates, {1, places.size(), width}));
  op.Give(b.Reshape(result, x.shape()));
}

void ScatterElements(Operation& op) {
  Emitter& b = op.b;
  const Value &x = op.input(), &indices = op.InputOf(1, x.rank());
  const int64_t axis = op.Axis(0), last = x.rank() - 1;
  Shape lines = x.shape();
  lines[axis] = indices.size(axis);
  if (b.IsConstant(indices) || indices.shape() != lines) {
    return ScatterFlat(op, ElementPlaces(b, x.shape(), indices, axis), x.rank());
  }
  // Each line along the axis has only its own indices to compare with.
  lines.erase(lines.begin() + axis);
  const auto by_line = [&](const Value& value) {
    return b.Reshape(b.MoveAxis(value, axis, last), {Elements(lines), value.size(axis), 1});
  };
  const Value places = b.Apply(Op::kIndex, b.At(by_line(indices), 2, 0), b.Integer(x.size(axis)));
  const Value result =
      Scattered(op, by_line(x), places, by_line(op.InputShaped(2, indices.shape())));
  op.Give(b.MoveAxis(b.Reshape(result, Joined({lines, {x.size(axis)}})), last, axis));
}

void ScatterNd(Operation& op) {
  const Value& indices = op.InputFrom(1, 1);
  ScatterFlat(op, TuplePlaces(op.b, op.input().shape(), indices, 0), indices.shape().back());
}

void TensorScatter(Operation& op) {
  Emitter& b = op.b;
  const int64_t axis = op.Axis(-2);
  if (axis == 0) Reject("its axis is that of the batch");
  const Value cache = b.MoveAxis(op.input(), axis, 1);
  const Value update = b.MoveAxis(op.InputOf(1, cache.rank()), axis, 1);
  const int64_t batch = cache.size(0), rows = cache.size(1), count = update.size(1);
  const int64_t width = Elements(SizesOf(cache, AxisRange(2, cache.rank())));
  const Value first =
      op.HasInput(2) ? op.InputShaped(2, {batch}) : b.Full({batch}, Type::kInteger, 0);
  Value places = b.Plus(b.Trailing(first, 1), b.Iota(count));
  if (op.Text("mode", "linear") == "circular")
    places = b.Apply(Op::kRemainder, places, b.Integer(rows));
  const Value result =
      ScatterRows(b, b.Reshape(cache, {batch, rows, width}), b.Within(places, rows - 1),
                  b.Reshape(update, {batch, count, width}), std::nullopt);
  op.Give(b.MoveAxis(b.Reshape(result, cache.shape()), 1, axis));
}

constexpr Rule kRules[] = {
    {"Scatter", ScatterElements, "axis"},
    {"ScatterElements", ScatterElements, "axis reduction=none|add|mul|max|min|mean"},
    {"ScatterND", ScatterNd, "reduction=none|add|mul|max|min|mean"},
    {"TensorScatter", TensorScatter, "axis mode=linear|circular"},
};

}  // namespace

Value ScatterRows(Emitter& b, const Value& data, const Value& places, const Value& updates,
                  Combination combination) {
  if (updates.size() == 0) return data;
  if (!b.IsConstant(places)) return ScatterUnknownRows(b, data, places, updates, combination);
  const int64_t batch = data.size(0), rows = data.size(1);
  const Axes known = b.ReadIntegers(b.Plus(places, b.Times(b.Iota(batch, 1), b.Integer(rows))));
  const Value all = b.Regroup(data, 0, 2, {batch * rows});
  const Value listed = b.Regroup(updates, 0, 2, {places.size()});
  return b.Reshape(combination ? CombineKnownRows(b, all, known, listed, *combination)
                               : ReplaceKnownRows(b, all, known, listed),
                   data.shape());
}

std::span<const Rule> ScatterRules() { return kRules; }

}  // namespace rondo::onnx::lowering

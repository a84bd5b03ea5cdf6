#include "server/loader/onnx/import/emitter.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace rondo::onnx::lowering {
namespace {

constexpr int64_t kMaxReserved = int64_t{1} << 26;
constexpr int64_t kMaxSize = int64_t{1} << 30;

Type TypeAmong(const Term& a, const Term& b) {
  for (const Term* term : {&a, &b}) {
    if (const auto* value = std::get_if<Value>(term)) return value->type;
  }
  return Type::kFloat;
}

// Whether each is the one before it, moved by the same distance in the same node.
bool AreEvenlySpaced(std::span<const Value> parts, int64_t distance) {
  Value expected = parts[0];
  for (const Value& part : parts) {
    if (part.view != expected.view || part.depth != expected.depth) return false;
    expected.view.offset += distance;
  }
  return true;
}

}  // namespace

Axes AxisRange(int64_t first, int64_t end) {
  Axes axes(std::max<int64_t>(end - first, 0));
  std::ranges::iota(axes, first);
  return axes;
}

int64_t AxisIndex(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) Reject("a tensor of rank {} has no axis {}", rank, axis);
  return axis < 0 ? axis + rank : axis;
}

Axes AxisIndices(Axes axes, int64_t rank) {
  std::vector<bool> seen(rank);
  for (int64_t& axis : axes) {
    axis = AxisIndex(axis, rank);
    if (seen[axis]) Reject("it names axis {} twice", axis);
    seen[axis] = true;
  }
  return axes;
}

Shape SizesOf(const Value& x, const Axes& axes) {
  Shape sizes;
  for (const int64_t axis : axes) sizes.push_back(x.size(axis));
  return sizes;
}

Shape Joined(std::initializer_list<Shape> parts) {
  Shape all;
  for (const Shape& part : parts) {
    for (const int64_t size : part) all.push_back(size);
  }
  return all;
}

int64_t Bounded(int64_t number, int64_t least, std::string_view what) {
  least = std::max(least, -kMaxSize);
  if (number >= least && number <= kMaxSize) return number;
  Reject("its {} is {}; it must be from {} to {}", what, number, least, kMaxSize);
}

int64_t Emitter::Reserve(const Shape& shape) {
  double elements = 1;
  for (const int64_t size : shape) {
    elements *= static_cast<double>(std::max<int64_t>(Bounded(size, 0, "size"), 1));
  }
  if (elements > static_cast<double>(kMaxReserved - reserved_)) {
    graph::Throw(Code::kResourceExhausted,
                 "the graph's tables of indices and factors take more than {} values",
                 kMaxReserved);
  }
  reserved_ += Elements(shape);
  return Elements(shape);
}

Value Emitter::Number(Type type, double number) {
  if (type == Type::kFloat) return Float(number);
  using Limits = std::numeric_limits<int64_t>;
  if (std::abs(number) < 0x1p63) return Integer(static_cast<int64_t>(number));
  return Integer(number > 0 ? Limits::max() : Limits::min());
}

Value Emitter::Full(const Shape& shape, Type type, double number) {
  return Broadcast(Number(type, number), shape);
}

Value Emitter::Vector(std::vector<int64_t> values) {
  const Shape shape = {std::ssize(values)};
  return Integers(shape, std::move(values));
}

Value Emitter::Vector(std::vector<float> values) {
  const Shape shape = {std::ssize(values)};
  return Floats(shape, std::move(values));
}

Value Emitter::Iota(int64_t count, int64_t trailing) {
  return Trailing(Vector(AxisRange(0, Reserve({count}))), trailing);
}

Value Emitter::ValueOf(const Term& term, Type type) {
  const auto* value = std::get_if<Value>(&term);
  return value != nullptr ? *value : Number(type, std::get<double>(term));
}

Value Emitter::Binary(Op op, const Term& a, const Term& b) {
  const Type type = TypeAmong(a, b);
  return Apply(op, std::vector{ValueOf(a, type), ValueOf(b, type)});
}

Value Emitter::Where(const Value& condition, const Term& a, const Term& b) {
  const Type type = TypeAmong(a, b);
  return Apply(Op::kSelect, std::vector{condition, ValueOf(a, type), ValueOf(b, type)});
}

Value Emitter::Clamp(const Value& x, double least, double most) {
  return Binary(Op::kMin, Binary(Op::kMax, x, least), most);
}

Value Emitter::Power(const Value& x, double exponent) {
  if (exponent == 1) return x;
  if (exponent == 2) return Times(x, x);
  if (exponent == 3) return Times(Times(x, x), x);
  if (exponent == 0.5) return Apply(Op::kSqrt, x);
  if (exponent == -0.5) return Over(1.0, Apply(Op::kSqrt, x));
  if (exponent == -1) return Over(1.0, x);
  return Binary(Op::kPow, x, exponent);
}

Value Emitter::Convert(const Array& x, DType to) {
  if (x.type == to) return x.value;
  if (to == DType::kBool) return Not(Equal(x.value, 0.0));
  const bool real = x.value.type == Type::kFloat;
  if (IsFloat(to)) {
    Value wide = real ? x.value : Apply(Op::kToFloat, x.value);
    if (to == DType::kF32 || x.type == DType::kBool) return wide;
    return Apply(to == DType::kF16 ? Op::kRoundF16 : Op::kRoundBF16, wide);
  }
  const Value whole = real ? Apply(Op::kToInteger, x.value) : x.value;
  const bool fits = x.type == DType::kBool || (!real && SizeOf(x.type) < SizeOf(to));
  return fits ? whole : Wrap(whole, to);
}

Value Emitter::Wrap(const Value& x, DType type) {
  if (x.type == Type::kFloat || type == DType::kI64) return x;
  const int64_t range = int64_t{1} << (8 * SizeOf(type));
  const int64_t half = type == DType::kU8 ? 0 : range / 2;
  if (x.size() == 1 && IsConstant(x)) {
    const int64_t known = ReadIntegers(x)[0];
    if (known >= -half && known < range - half) return x;
  }
  if (half == 0) return Apply(Op::kBitAnd, x, Integer(range - 1));
  const Value shift = Integer(half);
  return Minus(Apply(Op::kBitAnd, Plus(x, shift), Integer(range - 1)), shift);
}

Value Emitter::Within(const Value& x, int64_t most) {
  const Value end = Integer(most + 1);
  return Apply(Op::kIndex, Where(Less(x, 0.0), end, x), end);
}

Value Emitter::Mean(const Value& x, const Axes& axes) {
  const Value sum = Total(x, axes);
  const int64_t terms = Elements(SizesOf(x, axes));
  return terms == 1 ? sum : Over(sum, static_cast<double>(terms));
}

Value Emitter::Softmax(const Value& x, const Axes& axes) {
  if (x.size() == 0) return x;
  const Value powers = Apply(Op::kExp, Minus(x, Detached(Reduce(Reduction::kMax, x, axes))));
  return Over(powers, Total(powers, axes));
}

Value Emitter::MatMul(const Value& a, const Value& b) {
  if (a.rank() < 2 || b.rank() < 2 || a.size(a.rank() - 1) != b.size(b.rank() - 2)) {
    Reject("tensors of shapes {} and {} cannot be multiplied", ShapeText(a.shape()),
           ShapeText(b.shape()));
  }
  const int64_t depth = std::max(a.rank(), b.rank()) - 1;
  return At(Contract(Trailing(a, 1), Unsqueeze(b, b.rank() - 2), Axes{depth}), depth, 0);
}

Value Emitter::MoveAxis(const Value& x, int64_t from, int64_t to) {
  Axes order = AxisRange(0, x.rank());
  order.erase(order.begin() + AxisIndex(from, x.rank()));
  order.insert(order.begin() + AxisIndex(to, x.rank()), AxisIndex(from, x.rank()));
  return Transpose(x, order);
}

Value Emitter::Regroup(const Value& x, int64_t first, int64_t count, const Shape& sizes) {
  if (first < 0 || count < 0 || first + count > x.rank()) {
    Reject("a tensor of shape {} has too few axes", ShapeText(x.shape()));
  }
  return Reshape(x, Joined({SizesOf(x, AxisRange(0, first)), sizes,
                            SizesOf(x, AxisRange(first + count, x.rank()))}));
}

Value Emitter::At(const Value& x, int64_t axis, int64_t index) {
  return Regroup(Slice(x, axis, index, 1), axis, 1, {});
}

Value Emitter::Reverse(const Value& x, int64_t axis) {
  const int64_t size = x.size(AxisIndex(axis, x.rank()));
  return Slice(x, axis, size - 1, size, -1);
}

Value Emitter::Stack(std::span<const Value> parts, int64_t axis) {
  if (parts.empty()) Reject("there is nothing to stack");
  const int64_t distance = parts.size() > 1 ? parts[1].view.offset - parts[0].view.offset : 0;
  if (AreEvenlySpaced(parts, distance)) {
    Value all = parts[0];
    all.view.axes.insert(all.view.axes.begin(), graph::Layout(std::ssize(parts), distance));
    return MoveAxis(Broadcast(all, all.shape()), 0, axis);
  }
  std::vector<Value> rows;
  for (const Value& part : parts) rows.push_back(Unsqueeze(part, axis));
  return Concat(rows, axis);
}

Value Emitter::Extract(const Value& x, int64_t axis, int64_t first, int64_t count,
                       const Term& fill) {
  const int64_t before = std::clamp<int64_t>(-first, 0, Bounded(count, 0, "padded size"));
  const int64_t inside = std::clamp<int64_t>(x.size(axis) - (first + before), 0, count - before);
  Value kept = Slice(x, axis, first + before, inside);
  if (inside == count) return kept;
  const Value filler = ValueOf(fill, x.type);
  const auto padding = [&](int64_t size) {
    Shape shape = x.shape();
    shape[axis] = size;
    return Broadcast(filler, shape);
  };
  return Join({padding(before), kept, padding(count - before - inside)}, axis);
}

}  // namespace rondo::onnx::lowering

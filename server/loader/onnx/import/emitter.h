// A builder with the shorthands that rules are written in.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <variant>
#include <vector>

#include "graph/builder.h"
#include "server/loader/onnx/import/program.h"

namespace rondo::onnx::lowering {

using graph::Op;
using graph::Reduction;
using graph::Type;
using graph::Value;

using Axes = std::vector<int64_t>;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A value, with the element type that it has in the file.
struct Array {
  Value value;
  DType type = DType::kF32;
};

// A value, or a number that takes the type of the value beside it.
using Term = std::variant<Value, double>;

// The axes from `first` up to `end`.
Axes AxisRange(int64_t first, int64_t end);
// Of an axis that may count from the end.
int64_t AxisIndex(int64_t axis, int64_t rank);
// The same for several, which must differ.
Axes AxisIndices(Axes axes, int64_t rank);
// The sizes of those axes.
Shape SizesOf(const Value& x, const Axes& axes);
Shape Joined(std::initializer_list<Shape> parts);
// Checks a size, a stride or a padding from a file, so that sums of products of two cannot
// overflow.
int64_t Bounded(int64_t number, int64_t least, std::string_view what);

// Both need a divisor above zero.
constexpr int64_t FloorDiv(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }
constexpr int64_t CeilDiv(int64_t a, int64_t b) { return -FloorDiv(-a, b); }

class Emitter : public graph::Builder {
 public:
  explicit Emitter(bool for_gradients) : for_gradients_(for_gradients) {}

  // Counts the elements of a table that a rule is about to fill, against a limit, and gives them.
  int64_t Reserve(const Shape& shape);

  // An infinity gives the least or the greatest integer.
  Value Number(Type type, double number);
  Value Full(const Shape& shape, Type type, double number);
  Value Vector(std::vector<int64_t> values);
  Value Vector(std::vector<float> values);
  // The integers from zero, along the first axis, with `trailing` axes of size 1 after it.
  Value Iota(int64_t count, int64_t trailing = 0);

  Value Binary(Op op, const Term& a, const Term& b);
  Value Plus(const Term& a, const Term& b) { return Binary(Op::kAdd, a, b); }
  Value Minus(const Term& a, const Term& b) { return Binary(Op::kSub, a, b); }
  Value Times(const Term& a, const Term& b) { return Binary(Op::kMul, a, b); }
  Value Over(const Term& a, const Term& b) { return Binary(Op::kDiv, a, b); }
  Value Less(const Term& a, const Term& b) { return Binary(Op::kLess, a, b); }
  Value Equal(const Term& a, const Term& b) { return Binary(Op::kEqual, a, b); }
  Value Not(const Value& x) { return Minus(1.0, x); }
  Value Where(const Value& condition, const Term& a, const Term& b);
  Value Clamp(const Value& x, double least, double most);
  // The same values, through which no gradient flows.
  Value Detached(const Value& x) {
    return for_gradients_ && x.type == Type::kFloat ? Apply(Op::kDetach, x) : x;
  }
  Value Power(const Value& x, double exponent);
  // Adds no node for a factor of 1.
  Value Scaled(const Value& x, double factor) { return factor == 1 ? x : Times(x, factor); }

  // As ONNX's Cast.
  Value Convert(const Array& x, DType to);
  // Brings the result of integer arithmetic back into the range of a narrow type.
  Value Wrap(const Value& x, DType type);
  // Gives `x`, and faults unless it lies from zero to `most`.
  Value Within(const Value& x, int64_t most);

  // Those axes stay, with size 1.
  Value Total(const Value& x, const Axes& axes) { return Reduce(Reduction::kSum, x, axes); }
  Value Mean(const Value& x, const Axes& axes);
  Value Softmax(const Value& x, const Axes& axes);
  // Of [..., m, k] and [..., k, n].
  Value MatMul(const Value& a, const Value& b);

  Value Permute(const Value& x, const Axes& order) { return Transpose(x, order); }
  Value MoveAxis(const Value& x, int64_t from, int64_t to);
  // Replaces `count` axes, from `first` on, by axes of those sizes.
  Value Regroup(const Value& x, int64_t first, int64_t count, const Shape& sizes);
  Value Unsqueeze(const Value& x, int64_t axis) { return Regroup(x, axis, 0, {1}); }
  // Appends axes of size 1.
  Value Trailing(const Value& x, int64_t count) { return Regroup(x, x.rank(), 0, Shape(count, 1)); }
  // One place along an axis, without that axis.
  Value At(const Value& x, int64_t axis, int64_t index);
  Value Reverse(const Value& x, int64_t axis);
  Value Join(const std::vector<Value>& parts, int64_t axis) { return Concat(parts, axis); }
  // Along a new axis. Evenly spaced views of one node need no copy.
  Value Stack(std::span<const Value> parts, int64_t axis);
  // As Slice, but what lies outside the axis is `fill`, which is a scalar.
  Value Extract(const Value& x, int64_t axis, int64_t first, int64_t count, const Term& fill = 0.0);

 private:
  Value ValueOf(const Term& term, Type type);

  bool for_gradients_;
  int64_t reserved_ = 0;
};

}  // namespace rondo::onnx::lowering

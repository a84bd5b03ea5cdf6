// Reductions, running sums and softmaxes.
#include <algorithm>

#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

// Those axes stay, with size 1.
using Reducer = Value(Emitter& b, const Array& x, const Axes& axes);

Value Sum(Emitter& b, const Array& x, const Axes& axes) {
  return b.Wrap(b.Total(x.value, axes), x.type);
}

Value Mean(Emitter& b, const Array& x, const Axes& axes) { return b.Mean(x.value, axes); }

Value Product(Emitter& b, const Array& x, const Axes& axes) {
  return b.Wrap(b.Reduce(Reduction::kProduct, x.value, axes), x.type);
}

// Of no terms, it is the far end of the type's range.
template <Reduction kReduction>
Value Extreme(Emitter& b, const Array& x, const Axes& axes) {
  if (Elements(SizesOf(x.value, axes)) > 0) return b.Reduce(kReduction, x.value, axes);
  const bool least = kReduction == Reduction::kMax;
  double end = least ? -kInfinity : kInfinity;
  if (x.type == DType::kBool || x.type == DType::kU8) {
    end = least ? 0 : x.type == DType::kU8 ? 255 : 1;
  } else if (!IsFloat(x.type) && x.type != DType::kI64) {
    const auto half = static_cast<double>(int64_t{1} << (8 * SizeOf(x.type) - 1));
    end = least ? -half : half - 1;
  }
  return b.Full(b.Total(x.value, axes).shape(), x.value.type, end);
}

Value L1(Emitter& b, const Array& x, const Axes& axes) {
  return Sum(b, {b.Apply(Op::kAbs, x.value), x.type}, axes);
}

Value SumSquare(Emitter& b, const Array& x, const Axes& axes) {
  return Sum(b, {b.Power(x.value, 2), x.type}, axes);
}

// The choice stops the root's infinite gradient at zero.
Value L2(Emitter& b, const Array& x, const Axes& axes) {
  const Value sum = SumSquare(b, x, axes);
  return b.Apply(Op::kSqrt, b.Where(b.Equal(sum, 0.0), 0.0, sum));
}

Value LogSum(Emitter& b, const Array& x, const Axes& axes) {
  return b.Apply(Op::kLog, Sum(b, x, axes));
}

Value LogSumExp(Emitter& b, const Array& x, const Axes& axes) {
  const Value most = b.Detached(Extreme<Reduction::kMax>(b, x, axes));
  const Value shift = b.Where(b.Less(b.Apply(Op::kAbs, most), kInfinity), most, 0.0);
  return b.Plus(LogSum(b, {b.Apply(Op::kExp, b.Minus(x.value, shift))}, axes), shift);
}

// For a reducer that takes only floats.
template <Reducer kReducer>
Value InFloats(Emitter& b, const Array& x, const Axes& axes) {
  if (IsFloat(x.type)) return kReducer(b, x, axes);
  return b.Convert({kReducer(b, {b.Convert(x, DType::kF32)}, axes)}, x.type);
}

Value KeptOrDropped(Operation& op, const Value& reduced, const Axes& axes) {
  if (op.Int("keepdims", 1) != 0) return reduced;
  Axes others = AxisRange(0, reduced.rank());
  std::erase_if(others, [&](int64_t axis) { return std::ranges::contains(axes, axis); });
  return op.b.Reshape(reduced, SizesOf(reduced, others));
}

template <Reducer kReducer>
void Reduce(Operation& op) {
  const int64_t rank = op.input().rank();
  Axes axes = AxisIndices(op.List("axes", 1).value_or(Axes()), rank);
  if (axes.empty() && op.Int("noop_with_empty_axes", 0) == 0) axes = AxisRange(0, rank);
  op.Give(KeptOrDropped(op, kReducer(op.b, op.array(0), axes), axes));
}

template <Reduction kReduction>
void Arg(Operation& op) {
  Emitter& b = op.b;
  const Axes axes = {op.Axis(0)};
  const bool last = op.Int("select_last_index", 0) != 0;
  Value place = b.Reduce(kReduction, last ? b.Reverse(op.input(), axes[0]) : op.input(), axes);
  if (last) place = b.Minus(b.Integer(op.input().size(axes[0]) - 1), place);
  op.Give(KeptOrDropped(op, place, axes), DType::kI64);
}

// Each round doubles the number of terms that every element holds.
template <Op kOp>
void Accumulate(Operation& op) {
  Emitter& b = op.b;
  Value x = op.input();
  const int64_t axis = AxisIndex(op.ConstantInt(1), x.rank()), size = x.size(axis);
  const auto shifted = [&](int64_t distance) {
    return b.Extract(x, axis, op.Int("reverse", 0) != 0 ? distance : -distance, size,
                     kOp == Op::kMul ? 1.0 : 0.0);
  };
  if (op.Int("exclusive", 0) != 0) x = shifted(1);
  for (int64_t distance = 1; distance < size; distance *= 2) x = b.Apply(kOp, x, shifted(distance));
  op.GiveWrapped(x);
}

// In the same rounds.
void LogCumSumExp(Operation& op) {
  Emitter& b = op.b;
  Value x = op.input();
  const int64_t axis = op.Axis(0), size = x.size(axis);
  for (int64_t distance = 1; distance < size; distance *= 2) {
    const Value earlier = b.Extract(x, axis, -distance, size, -kInfinity);
    const Value most = b.Apply(Op::kMax, x, earlier);
    const Value gap =
        b.Where(b.Equal(x, earlier), 0.0, b.Minus(b.Apply(Op::kMin, x, earlier), most));
    x = b.Plus(most, b.Apply(Op::kSoftplus, gap));
  }
  op.Give(x);
}

// Before opset 13, they take all axes from theirs on as one.
Axes SoftmaxAxes(const Operation& op) {
  return op.step.opset < 13 ? AxisRange(op.Axis(1), op.input().rank()) : Axes{op.Axis(-1)};
}

void Softmax(Operation& op) { op.Give(op.b.Softmax(op.input(), SoftmaxAxes(op))); }

void LogSoftmax(Operation& op) {
  Emitter& b = op.b;
  const Axes axes = SoftmaxAxes(op);
  const Value shifted =
      b.Minus(op.input(), b.Detached(Extreme<Reduction::kMax>(b, op.array(0), axes)));
  op.Give(b.Minus(shifted, LogSum(b, {b.Apply(Op::kExp, shifted)}, axes)));
}

void Hardmax(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.input();
  const Axes axes = SoftmaxAxes(op);
  const Shape sizes = SizesOf(x, axes);
  const Value places =
      b.Trailing(b.Reshape(b.Iota(Elements(sizes)), sizes), x.rank() - 1 - axes.back());
  op.Give(x.size() == 0 ? x : b.Equal(b.Reduce(Reduction::kArgMax, x, axes), places));
}

constexpr std::string_view kReduceAttributes = "axes keepdims noop_with_empty_axes";

constexpr Rule kRules[] = {
    {"ArgMax", Arg<Reduction::kArgMax>, "axis keepdims select_last_index"},
    {"ArgMin", Arg<Reduction::kArgMin>, "axis keepdims select_last_index"},
    {"CumProd", Accumulate<Op::kMul>, "exclusive reverse", Inputs(1)},
    {"CumSum", Accumulate<Op::kAdd>, "exclusive reverse", Inputs(1)},
    {"Hardmax", Hardmax, "axis"},
    {"LogCumSumExp", LogCumSumExp, "axis"},
    {"LogSoftmax", LogSoftmax, "axis"},
    {"ReduceL1", Reduce<L1>, kReduceAttributes, Inputs(1)},
    {"ReduceL2", Reduce<InFloats<L2>>, kReduceAttributes, Inputs(1)},
    {"ReduceLogSum", Reduce<InFloats<LogSum>>, kReduceAttributes, Inputs(1)},
    {"ReduceLogSumExp", Reduce<InFloats<LogSumExp>>, kReduceAttributes, Inputs(1)},
    {"ReduceMax", Reduce<Extreme<Reduction::kMax>>, kReduceAttributes, Inputs(1)},
    {"ReduceMean", Reduce<Mean>, kReduceAttributes, Inputs(1)},
    {"ReduceMin", Reduce<Extreme<Reduction::kMin>>, kReduceAttributes, Inputs(1)},
    {"ReduceProd", Reduce<Product>, kReduceAttributes, Inputs(1)},
    {"ReduceSum", Reduce<Sum>, kReduceAttributes, Inputs(1)},
    {"ReduceSumSquare", Reduce<SumSquare>, kReduceAttributes, Inputs(1)},
    {"Softmax", Softmax, "axis"},
};

}  // namespace

std::span<const Rule> ReductionRules() { return kRules; }

}  // namespace rondo::onnx::lowering

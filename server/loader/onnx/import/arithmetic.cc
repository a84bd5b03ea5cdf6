// Arithmetic, logic, comparison and casts, element by element.
#include <algorithm>

#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

template <Op kOp>
void Unary(Operation& op) {
  op.GiveWrapped(op.b.Apply(kOp, op.input()));
}

// Of one input or more.
Value Combined(Operation& op, Op combine) {
  op.CheckSameType(0, op.inputs());
  Value result = op.input();
  for (int64_t index = 1; index < op.inputs(); ++index) {
    result = op.b.Apply(combine, result, op.input(index));
  }
  return result;
}

// For a result that can leave the range of its type.
template <Op kOp>
void Wrapping(Operation& op) {
  op.GiveWrapped(Combined(op, kOp));
}

template <Op kOp>
void InRange(Operation& op) {
  op.Give(Combined(op, kOp));
}

void Mean(Operation& op) {
  op.Give(op.b.Over(Combined(op, Op::kAdd), static_cast<double>(op.inputs())));
}

template <Op kOp, bool kSwapped = false>
void Compare(Operation& op) {
  op.CheckSameType(0, 2);
  op.Give(op.b.Apply(kOp, op.input(kSwapped ? 1 : 0), op.input(kSwapped ? 0 : 1)), DType::kBool);
}

void Not(Operation& op) { op.Give(op.b.Not(op.input())); }

void Xor(Operation& op) { op.Give(op.b.Not(op.b.Equal(op.input(0), op.input(1)))); }

void BitwiseNot(Operation& op) { op.GiveWrapped(op.b.Binary(Op::kBitXor, op.input(), -1.0)); }

void BitShift(Operation& op) {
  const bool left = op.Text("direction", "") == "LEFT";
  const Value shifted = Combined(op, left ? Op::kShiftLeft : Op::kShiftRight);
  if (left || op.type() == DType::kU8) return op.GiveWrapped(shifted);
  // A signed type fills with its sign.
  Emitter& b = op.b;
  const auto flipped = [&](const Value& x) { return b.Binary(Op::kBitXor, x, -1.0); };
  const Value negative = flipped(b.Apply(Op::kShiftRight, flipped(op.input()), op.input(1)));
  op.Give(b.Where(b.Less(op.input(), 0.0), negative, shifted));
}

void Reciprocal(Operation& op) { op.Give(op.b.Over(1.0, op.input())); }

// Near zero, these two use forms in which nothing cancels.
void Expm1(Operation& op) {
  Emitter& b = op.b;
  const Value &x = op.input(), half = b.Times(x, 0.5);
  const Value near = b.Times(b.Times(b.Apply(Op::kSinh, half), b.Apply(Op::kExp, half)), 2.0);
  op.Give(b.Where(b.Less(b.Apply(Op::kAbs, x), 1.0), near, b.Minus(b.Apply(Op::kExp, x), 1.0)));
}

void Log1p(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.input();
  const Value near = b.Times(b.Apply(Op::kAtanh, b.Over(x, b.Plus(x, 2.0))), 2.0);
  op.Give(b.Where(b.Less(b.Apply(Op::kAbs, x), 0.5), near, b.Apply(Op::kLog, b.Plus(x, 1.0))));
}

void Mod(Operation& op) {
  Emitter& b = op.b;
  const Value rest = Combined(op, Op::kRemainder);
  if (op.Int("fmod", 0) != 0) return op.Give(rest);
  const Value& divisor = op.input(1);
  const Value opposed = b.Less(b.Times(b.Apply(Op::kSign, rest), b.Apply(Op::kSign, divisor)), 0.0);
  op.Give(b.Where(opposed, b.Plus(rest, divisor), rest));
}

void Pow(Operation& op) {
  Emitter& b = op.b;
  if (!IsFloat(op.type(0)) && !IsFloat(op.type(1))) {
    return op.GiveWrapped(b.Apply(Op::kPow, op.input(0), op.input(1)));
  }
  const Value base = b.Convert(op.array(0), DType::kF32);
  const Value exponent = b.Convert(op.array(1), DType::kF32);
  const Value power =
      b.IsConstant(exponent) && exponent.size() == 1
          ? b.Power(b.Regroup(base, 0, 0,
                              Shape(std::max<int64_t>(exponent.rank() - base.rank(), 0), 1)),
                    b.ReadFloats(exponent)[0])
          : b.Apply(Op::kPow, base, exponent);
  op.Give(IsFloat(op.type()) ? power : b.Convert({power}, op.type()));
}

void Clip(Operation& op) {
  op.CheckSameType(0, 3);
  Value x = op.input();
  const auto bound = [&](Op limit, std::string_view name, size_t index) {
    if (op.Has(name)) x = op.b.Binary(limit, x, op.Float(name, 0));
    if (op.HasInput(index)) x = op.b.Apply(limit, x, op.Scalar(index));
  };
  bound(Op::kMax, "min", 1);
  bound(Op::kMin, "max", 2);
  op.Give(x);
}

void IsNan(Operation& op) { op.Give(op.b.Not(op.b.Equal(op.input(), op.input())), DType::kBool); }

void IsInf(Operation& op) {
  Emitter& b = op.b;
  Value found = b.Full(op.input().shape(), Type::kFloat, 0);
  if (op.Int("detect_positive", 1) != 0) found = b.Equal(op.input(), kInfinity);
  if (op.Int("detect_negative", 1) != 0) found = b.Plus(found, b.Equal(op.input(), -kInfinity));
  op.Give(found, DType::kBool);
}

void Where(Operation& op) {
  op.CheckSameType(1, 3);
  op.Give(op.b.Where(op.input(0), op.input(1), op.input(2)), op.type(1));
}

void Cast(Operation& op) {
  const DType to = ElementType(op.Int("to"));
  op.Give(op.b.Convert(op.array(0), to), to);
}

void CastLike(Operation& op) { op.Give(op.b.Convert(op.array(0), op.type(1)), op.type(1)); }

constexpr Rule kRules[] = {
    {"Abs", Unary<Op::kAbs>},
    {"Acos", Unary<Op::kAcos>},
    {"Acosh", Unary<Op::kAcosh>},
    {"Add", Wrapping<Op::kAdd>},
    {"And", InRange<Op::kMul>},
    {"Asin", Unary<Op::kAsin>},
    {"Asinh", Unary<Op::kAsinh>},
    {"Atan", Unary<Op::kAtan>},
    {"Atanh", Unary<Op::kAtanh>},
    {"BitShift", BitShift, "direction=LEFT|RIGHT"},
    {"BitwiseAnd", InRange<Op::kBitAnd>},
    {"BitwiseNot", BitwiseNot},
    {"BitwiseOr", InRange<Op::kBitOr>},
    {"BitwiseXor", InRange<Op::kBitXor>},
    {"Cast", Cast, "to:type saturate round_mode"},
    {.name = "CastLike",
     .lower = CastLike,
     .attributes = "saturate round_mode",
     .shape_only = Inputs(1)},
    {"Ceil", Unary<Op::kCeil>},
    {"Clip", Clip, "min max"},
    {"Cos", Unary<Op::kCos>},
    {"Cosh", Unary<Op::kCosh>},
    {"Div", Wrapping<Op::kDiv>},
    {"Equal", Compare<Op::kEqual>},
    {"Erf", Unary<Op::kErf>},
    {"Exp", Unary<Op::kExp>},
    {"Expm1", Expm1},
    {"Floor", Unary<Op::kFloor>},
    {"Greater", Compare<Op::kLess, true>},
    {"GreaterOrEqual", Compare<Op::kLessOrEqual, true>},
    {"IsInf", IsInf, "detect_negative detect_positive"},
    {"IsNaN", IsNan},
    {"Less", Compare<Op::kLess>},
    {"LessOrEqual", Compare<Op::kLessOrEqual>},
    {"Log", Unary<Op::kLog>},
    {"Log1p", Log1p},
    {"Max", InRange<Op::kMax>},
    {"Mean", Mean},
    {"Min", InRange<Op::kMin>},
    {"Mod", Mod, "fmod"},
    {"Mul", Wrapping<Op::kMul>},
    {"Neg", Unary<Op::kNeg>},
    {"Not", Not},
    {"Or", InRange<Op::kMax>},
    {"Pow", Pow},
    {"Reciprocal", Reciprocal},
    {"Round", Unary<Op::kRound>},
    {"Sign", Unary<Op::kSign>},
    {"Sin", Unary<Op::kSin>},
    {"Sinh", Unary<Op::kSinh>},
    {"Sqrt", Unary<Op::kSqrt>},
    {"Sub", Wrapping<Op::kSub>},
    {"Sum", Wrapping<Op::kAdd>},
    {"Tan", Unary<Op::kTan>},
    {"Where", Where},
    {"Xor", Xor},
};

}  // namespace

std::span<const Rule> ArithmeticRules() { return kRules; }

}  // namespace rondo::onnx::lowering

// The operations on single elements. What they give here is what every back end must give.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace rondo::graph {

// Back ends hold floats in f32 and integers in i64. A truth value is the float 0 or 1.
enum class Type : uint8_t { kFloat, kInteger };

constexpr int64_t SizeOf(Type type) { return type == Type::kFloat ? 4 : 8; }

// The operands of one have the same type, and so has its result, unless a comment says otherwise.
enum class Op : uint8_t {
  // Of one operand of either type.
  kCopy,
  kNeg,
  kAbs,
  kSign,
  // Of one float.
  kRelu,
  kSigmoid,
  kTanh,
  kSqrt,
  kExp,
  kLog,
  kSoftplus,
  kErf,
  kSin,
  kCos,
  kTan,
  kAsin,
  kAcos,
  kAtan,
  kSinh,
  kCosh,
  kAsinh,
  kAcosh,
  kAtanh,
  kFloor,
  kCeil,
  kRound,      // Halves go to the even neighbour.
  kRoundF16,   // To the nearest f16.
  kRoundBF16,  // To the nearest bf16.
  kDetach,     // A copy through which no gradient flows. No back end has it.
  kToInteger,  // Towards zero. What no integer holds gives the lowest.
  // Of one integer.
  kToFloat,
  // Of two operands of either type. Integers wrap around, and their division by zero is a fault.
  kAdd,
  kSub,
  kMul,
  kDiv,        // Integers round towards zero.
  kRemainder,  // With the sign of the first operand.
  kPow,
  kMax,  // These two keep a NaN.
  kMin,
  kLess,  // These three give a truth value.
  kLessOrEqual,
  kEqual,
  // Of two floats: x, and the factor for an x below zero.
  kLeakyRelu,
  kElu,
  // Of two floats, whose bits are a key and a counter: a number from 0 up to 1.
  kRandom,
  // Of two integers. A shift by 64 or more gives zero, and one to the right fills with zeros.
  kBitAnd,
  kBitOr,
  kBitXor,
  kShiftLeft,
  kShiftRight,
  kIndex,  // An index, which counts from the end where negative, and a size. Outside it is a fault.
  // Of a truth value, what to give where it holds, and what to give elsewhere.
  kSelect,
};

constexpr int Arity(Op op) { return op < Op::kAdd ? 1 : op < Op::kSelect ? 2 : 3; }

// `operand` is the type of the last operand.
constexpr Type ResultType(Op op, Type operand) {
  if (op == Op::kToInteger) return Type::kInteger;
  const bool compares = op >= Op::kLess && op <= Op::kEqual;
  return compares || op == Op::kToFloat ? Type::kFloat : operand;
}

constexpr bool CanFault(Op op, Type operand) {
  return operand == Type::kInteger && (op == Op::kDiv || op == Op::kRemainder || op == Op::kIndex);
}

// "add", "leaky_relu" and so on.
std::string_view Name(Op op);

// A Type says which of the two holds.
union Scalar {
  double real;
  int64_t integer;
};

// In double precision. `type` is that of the last operand. Absent at a fault.
std::optional<Scalar> Apply(Op op, Type type, Scalar a, Scalar b = {}, Scalar c = {});

}  // namespace rondo::graph

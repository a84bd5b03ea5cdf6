#include "graph/scalar.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "base/dtype.h"
#include "kernels/random.h"

namespace rondo::graph {
namespace {

double RoundTo(DType type, double x) {
  uint16_t narrow = 0;
  Convert(&x, DType::kF64, &narrow, type, 1);
  Convert(&narrow, type, &x, DType::kF64, 1);
  return x;
}

double OfOneFloat(Op op, double x) {
  switch (op) {
    case Op::kNeg:
      return -x;
    case Op::kAbs:
      return std::abs(x);
    case Op::kSign:
      return x > 0 ? 1 : x < 0 ? -1 : x;
    case Op::kRelu:
      return x < 0 ? 0 : x;
    case Op::kSigmoid:
      return 1 / (1 + std::exp(-x));
    case Op::kTanh:
      return std::tanh(x);
    case Op::kSqrt:
      return std::sqrt(x);
    case Op::kExp:
      return std::exp(x);
    case Op::kLog:
      return std::log(x);
    case Op::kSoftplus:
      return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
    case Op::kErf:
      return std::erf(x);
    case Op::kSin:
      return std::sin(x);
    case Op::kCos:
      return std::cos(x);
    case Op::kTan:
      return std::tan(x);
    case Op::kAsin:
      return std::asin(x);
    case Op::kAcos:
      return std::acos(x);
    case Op::kAtan:
      return std::atan(x);
    case Op::kSinh:
      return std::sinh(x);
    case Op::kCosh:
      return std::cosh(x);
    case Op::kAsinh:
      return std::asinh(x);
    case Op::kAcosh:
      return std::acosh(x);
    case Op::kAtanh:
      return std::atanh(x);
    case Op::kFloor:
      return std::floor(x);
    case Op::kCeil:
      return std::ceil(x);
    case Op::kRound:
      return std::nearbyint(x);
    case Op::kRoundF16:
      return RoundTo(DType::kF16, x);
    case Op::kRoundBF16:
      return RoundTo(DType::kBF16, x);
    default:
      return x;
  }
}

double OfFloats(Op op, double a, double b) {
  switch (op) {
    case Op::kAdd:
      return a + b;
    case Op::kSub:
      return a - b;
    case Op::kMul:
      return a * b;
    case Op::kDiv:
      return a / b;
    case Op::kRemainder:
      return std::fmod(a, b);
    case Op::kPow:
      return std::pow(a, b);
    case Op::kMax:
      return a > b || std::isnan(a) ? a : b;
    case Op::kMin:
      return a < b || std::isnan(a) ? a : b;
    case Op::kLeakyRelu:
      return a < 0 ? a * b : a;
    case Op::kElu:
      return a < 0 ? std::expm1(a) * b : a;
    case Op::kRandom:
      return Uniform(std::bit_cast<uint32_t>(static_cast<float>(a)),
                     std::bit_cast<uint32_t>(static_cast<float>(b)));
    default:
      return OfOneFloat(op, a);
  }
}

uint64_t Power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t power = 1, factor = base;
  for (uint64_t rest = exponent; rest != 0; rest >>= 1, factor *= factor) {
    if (rest % 2 != 0) power *= factor;
  }
  return power;
}

// Unsigned, so that it wraps around.
std::optional<uint64_t> OfIntegers(Op op, int64_t a, int64_t b) {
  const uint64_t x = a, y = b;
  if ((op == Op::kDiv || op == Op::kRemainder) && b == 0) return std::nullopt;
  if (op == Op::kIndex && (a < -b || a >= b)) return std::nullopt;
  switch (op) {
    case Op::kNeg:
      return -x;
    case Op::kAbs:
      return a < 0 ? -x : x;
    case Op::kSign:
      return int{a > 0} - int{a < 0};
    case Op::kAdd:
      return x + y;
    case Op::kSub:
      return x - y;
    case Op::kMul:
      return x * y;
    case Op::kDiv:
      return b == -1 ? -x : static_cast<uint64_t>(a / b);
    case Op::kRemainder:
      return b == -1 ? 0 : a % b;
    case Op::kPow:
      return Power(a, b);
    case Op::kMax:
      return std::max(a, b);
    case Op::kMin:
      return std::min(a, b);
    case Op::kBitAnd:
      return x & y;
    case Op::kBitOr:
      return x | y;
    case Op::kBitXor:
      return x ^ y;
    case Op::kShiftLeft:
      return y < 64 ? x << y : 0;
    case Op::kShiftRight:
      return y < 64 ? x >> y : 0;
    case Op::kIndex:
      return a < 0 ? a + b : a;
    default:
      return x;
  }
}

Scalar Compare(Op op, auto a, auto b) {
  const bool holds = op == Op::kLess ? a < b : op == Op::kEqual ? a == b : a <= b;
  return {.real = holds ? 1.0 : 0.0};
}

}  // namespace

std::string_view Name(Op op) {
  constexpr std::array kNames = {
      "copy",        "neg",        "abs",      "sign",     "relu",   "sigmoid",       "tanh",
      "sqrt",        "exp",        "log",      "softplus", "erf",    "sin",           "cos",
      "tan",         "asin",       "acos",     "atan",     "sinh",   "cosh",          "asinh",
      "acosh",       "atanh",      "floor",    "ceil",     "round",  "round_f16",     "round_bf16",
      "detach",      "to_integer", "to_float", "add",      "sub",    "mul",           "div",
      "remainder",   "pow",        "max",      "min",      "less",   "less_or_equal", "equal",
      "leaky_relu",  "elu",        "random",   "bit_and",  "bit_or", "bit_xor",       "shift_left",
      "shift_right", "index",      "select"};
  static_assert(kNames.size() == std::to_underlying(Op::kSelect) + 1);
  return kNames[std::to_underlying(op)];
}

std::optional<Scalar> Apply(Op op, Type type, Scalar a, Scalar b, Scalar c) {
  if (op == Op::kSelect) return a.real != 0 ? b : c;
  if (op == Op::kToFloat) return Scalar{.real = static_cast<double>(a.integer)};
  if (op == Op::kToInteger) {
    return Scalar{.integer = std::abs(a.real) < 0x1p63 ? static_cast<int64_t>(a.real)
                                                       : std::numeric_limits<int64_t>::min()};
  }
  if (op >= Op::kLess && op <= Op::kEqual) {
    return type == Type::kFloat ? Compare(op, a.real, b.real) : Compare(op, a.integer, b.integer);
  }
  if (type == Type::kFloat) return Scalar{.real = OfFloats(op, a.real, b.real)};
  const std::optional<uint64_t> bits = OfIntegers(op, a.integer, b.integer);
  if (!bits) return std::nullopt;
  return Scalar{.integer = static_cast<int64_t>(*bits)};
}

}  // namespace rondo::graph

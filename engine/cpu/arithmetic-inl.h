// The operations of maps, on arrays. A result may take the place of an operand.
#if defined(RONDO_ENGINE_CPU_ARITHMETIC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RONDO_ENGINE_CPU_ARITHMETIC_INL_H
#undef RONDO_ENGINE_CPU_ARITHMETIC_INL_H
#else
#define RONDO_ENGINE_CPU_ARITHMETIC_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <limits>

#include "graph/scalar.h"
#include "kernels/cpu/activations-inl.h"
#include "kernels/random.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::engine::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
namespace simd = rondo::cpu::HWY_NAMESPACE;
using graph::Op;
using simd::All;
using simd::kLanes;
using simd::kTag;
using simd::Vector;

template <typename Function, typename... Operands>
HWY_INLINE void ForVectors(int64_t count, float* out, const Function& function,
                           const Operands*... operands) {
  int64_t at = 0;
  for (; at + 2 * kLanes <= count; at += 2 * kLanes) {
    const Vector first = function(hn::LoadU(kTag, operands + at)...);
    const Vector second = function(hn::LoadU(kTag, operands + at + kLanes)...);
    hn::StoreU(first, kTag, out + at);
    hn::StoreU(second, kTag, out + at + kLanes);
  }
  if (at + kLanes <= count) {
    hn::StoreU(function(hn::LoadU(kTag, operands + at)...), kTag, out + at);
    at += kLanes;
  }
  if (at < count) {
    hn::StoreN(function(hn::LoadN(kTag, operands + at, count - at)...), kTag, out + at, count - at);
  }
}

// For lanes that a vector's formula does not cover.
inline HWY_NOINLINE Vector LaneByLane(Op op, Vector a, Vector b) {
  HWY_ALIGN float first[kLanes], second[kLanes];
  hn::Store(a, kTag, first);
  hn::Store(b, kTag, second);
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    const auto value =
        Apply(op, graph::Type::kFloat, {.real = first[lane]}, {.real = second[lane]});
    first[lane] = static_cast<float>(value.value_or(graph::Scalar{}).real);
  }
  return hn::Load(kTag, first);
}

HWY_INLINE auto IsNormalAndPositive(Vector x) {
  return hn::And(x >= All(std::numeric_limits<float>::min()),
                 x <= All(std::numeric_limits<float>::max()));
}

HWY_INLINE Vector Exp(Vector x) {
  return hn::AllFalse(kTag, x > All(simd::kGreatestExponent)) ? simd::Exp(x)
                                                              : LaneByLane(Op::kExp, x, x);
}

HWY_INLINE Vector Log(Vector x) {
  return hn::AllTrue(kTag, IsNormalAndPositive(x)) ? hn::Log(kTag, x) : LaneByLane(Op::kLog, x, x);
}

// The exponential's error grows with its argument.
HWY_INLINE Vector Pow(Vector x, Vector y) {
  const Vector exponent = y * hn::Log(kTag, x);
  const bool near = hn::AllTrue(kTag, hn::And(IsNormalAndPositive(x), hn::Abs(exponent) < All(12)));
  return near ? simd::Exp(exponent) : LaneByLane(Op::kPow, x, y);
}

// exp(x) - 1 is 2 t / (1 - t), with t = tanh(x / 2).
HWY_INLINE Vector Elu(Vector x, Vector factor) {
  const Vector t = simd::Tanh(x * All(0.5F));
  return hn::IfThenElse(x < All(0), factor * (t + t) / (All(1) - t), x);
}

HWY_INLINE Vector Softplus(Vector x) {
  return hn::IfThenZeroElse(x < All(0), x) + hn::Log1p(kTag, simd::Exp(hn::Neg(hn::Abs(x))));
}

// Minimax fits of erf(x) / x below 1, and of log(1 - erf(x)) from there to 4, within 1e-7.
HWY_INLINE Vector Erf(Vector x) {
  const Vector size = hn::Abs(x);
  const Vector near =
      x * simd::Polynomial(x * x, 1.12837917F, -0.376126258F, 0.112835851F, -0.0268538111F,
                           0.00518832563F, -0.000801017171F, 7.85377597e-05F);
  const Vector log =
      simd::Polynomial(hn::Min(size, All(4)) - All(1), -1.84960552F, -2.63896682F, -0.843118328F,
                       -0.0415007152F, 0.0098909295F, -0.00182618728F, 0.000185579675F);
  return hn::IfThenElse(size >= All(1), hn::CopySign(All(1) - simd::ExpPlus(log, 0), x), near);
}

// As kernels/random.h.
HWY_INLINE Vector Random(Vector key, Vector counter) {
  const hn::RebindToUnsigned<decltype(kTag)> words;
  const auto scramble = [&](auto bits) HWY_ATTR {
    bits = hn::Xor(bits, hn::ShiftRight<16>(bits)) * hn::Set(words, kFirstFactor);
    bits = hn::Xor(bits, hn::ShiftRight<13>(bits)) * hn::Set(words, kSecondFactor);
    return hn::Xor(bits, hn::ShiftRight<16>(bits));
  };
  const auto bits =
      scramble(scramble(hn::BitCast(words, key) + hn::Set(words, 1)) + hn::BitCast(words, counter));
  const hn::RebindToSigned<decltype(kTag)> integers;
  return hn::ConvertTo(kTag, hn::BitCast(integers, hn::ShiftRight<8>(bits))) * All(0x1p-24F);
}

HWY_INLINE Vector Truth(hn::Mask<decltype(kTag)> holds) {
  return hn::IfThenElseZero(holds, All(1));
}

inline HWY_NOINLINE void ApplyToFloats(Op op, int64_t count, float* out, const float* first,
                                       const float* second = nullptr,
                                       const float* third = nullptr) {
#define RONDO_CASE(name, parameters, value, ...) \
  case Op::name:                                 \
    return ForVectors(count, out, [] parameters HWY_ATTR { return value; }, __VA_ARGS__)
#define RONDO_UNARY(name, value) RONDO_CASE(name, (Vector x), value, first)
#define RONDO_BINARY(name, value) RONDO_CASE(name, (Vector x, Vector y), value, first, second)
  switch (op) {
    RONDO_UNARY(kCopy, x);
    RONDO_UNARY(kNeg, hn::Neg(x));
    RONDO_UNARY(kAbs, hn::Abs(x));
    RONDO_UNARY(kSign, hn::IfThenElse(hn::Abs(x) > All(0), hn::CopySign(All(1), x), x));
    RONDO_UNARY(kRelu, hn::IfThenZeroElse(x < All(0), x));
    RONDO_UNARY(kSigmoid, simd::Sigmoid(x));
    RONDO_UNARY(kTanh, simd::Tanh(x));
    RONDO_UNARY(kSqrt, hn::Sqrt(x));
    RONDO_UNARY(kExp, Exp(x));
    RONDO_UNARY(kLog, Log(x));
    RONDO_UNARY(kSoftplus, Softplus(x));
    RONDO_UNARY(kErf, Erf(x));
    RONDO_UNARY(kFloor, hn::Floor(x));
    RONDO_UNARY(kCeil, hn::Ceil(x));
    RONDO_UNARY(kRound, hn::Round(x));
    RONDO_BINARY(kAdd, x + y);
    RONDO_BINARY(kSub, x - y);
    RONDO_BINARY(kMul, x * y);
    RONDO_BINARY(kDiv, x / y);
    RONDO_BINARY(kPow, Pow(x, y));
    RONDO_BINARY(kMax, hn::IfThenElse(hn::Or(x > y, hn::IsNaN(x)), x, y));
    RONDO_BINARY(kMin, hn::IfThenElse(hn::Or(x < y, hn::IsNaN(x)), x, y));
    RONDO_BINARY(kLess, Truth(x < y));
    RONDO_BINARY(kLessOrEqual, Truth(x <= y));
    RONDO_BINARY(kEqual, Truth(x == y));
    RONDO_BINARY(kLeakyRelu, hn::IfThenElse(x < All(0), x * y, x));
    RONDO_BINARY(kElu, Elu(x, y));
    RONDO_BINARY(kRandom, Random(x, y));
    RONDO_CASE(kSelect, (Vector x, Vector y, Vector z), hn::IfThenElse(x == All(0), z, y), first,
               second, third);
    default:
      return ForVectors(
          count, out, [op](Vector x, Vector y) HWY_ATTR { return LaneByLane(op, x, y); }, first,
          Arity(op) == 1 ? first : second);
  }
#undef RONDO_BINARY
#undef RONDO_UNARY
#undef RONDO_CASE
}

inline void AddProducts(int64_t count, float* sums, const float* a, const float* b) {
  ForVectors(
      count, sums, [](Vector x, Vector y, Vector sum) HWY_ATTR { return hn::MulAdd(x, y, sum); }, a,
      b, sums);
}

}  // namespace rondo::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

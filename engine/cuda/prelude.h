// What every generated kernel can call: one function for each operation, under its name.
#pragma once

#include <string_view>

namespace rondo::engine::cuda {

inline constexpr std::string_view kPrelude = R"cuda(
typedef long long i64;
typedef unsigned long long u64;
struct Port { float* data; i64 stride; const int* rows; };
#define DEVICE static __device__ __forceinline__

DEVICE float* RowOf(const Port& port, i64 row) {
  return port.data + (port.rows ? port.rows[row] : row) * port.stride;
}

// Lets the next kernel begin to load, and waits until the last one has ended.
DEVICE void AwaitLastKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#define UNARY(type, name, value) DEVICE type op_##name(type a) { return value; }
#define BINARY(type, name, value) DEVICE type op_##name(type a, type b) { return value; }
#define LIBRARY(name) UNARY(float, name, name##f(a))
LIBRARY(tanh) LIBRARY(sqrt) LIBRARY(exp) LIBRARY(log) LIBRARY(erf) LIBRARY(sin) LIBRARY(cos)
LIBRARY(tan) LIBRARY(asin) LIBRARY(acos) LIBRARY(atan) LIBRARY(sinh) LIBRARY(cosh) LIBRARY(asinh)
LIBRARY(acosh) LIBRARY(atanh) LIBRARY(floor) LIBRARY(ceil)
UNARY(float, copy, a)
UNARY(float, neg, -a)
UNARY(float, abs, fabsf(a))
UNARY(float, sign, a > 0 ? 1.f : a < 0 ? -1.f : a)
UNARY(float, relu, a < 0 ? 0.f : a)
UNARY(float, sigmoid, __fdividef(1.f, 1.f + __expf(-a)))
UNARY(float, softplus, op_relu(a) + log1pf(expf(-fabsf(a))))
UNARY(float, round, rintf(a))
BINARY(float, add, a + b)
BINARY(float, sub, a - b)
BINARY(float, mul, a * b)
BINARY(float, div, a / b)
BINARY(float, remainder, fmodf(a, b))
BINARY(float, pow, powf(a, b))
BINARY(float, max, a > b || a != a ? a : b)
BINARY(float, min, a < b || a != a ? a : b)
BINARY(float, leaky_relu, a < 0 ? a * b : a)
BINARY(float, elu, a < 0 ? expm1f(a) * b : a)
BINARY(double, add, a + b)
UNARY(i64, neg, -(u64)a)
UNARY(i64, abs, a < 0 ? op_neg(a) : a)
UNARY(i64, sign, (a > 0) - (a < 0))
BINARY(i64, add, (u64)a + b)
BINARY(i64, sub, (u64)a - b)
BINARY(i64, mul, (u64)a * b)
BINARY(i64, div, b == 0 ? 0 : b == -1 ? op_neg(a) : a / b)
BINARY(i64, remainder, b == 0 || b == -1 ? 0 : a % b)
BINARY(i64, max, a > b ? a : b)
BINARY(i64, min, a < b ? a : b)
BINARY(i64, bit_and, a & b)
BINARY(i64, bit_or, a | b)
BINARY(i64, bit_xor, a ^ b)
BINARY(i64, shift_left, (u64)b < 64 ? (u64)a << b : 0)
BINARY(i64, shift_right, (u64)b < 64 ? (u64)a >> b : 0)
DEVICE bool faults_div(i64, i64 b) { return b == 0; }
DEVICE bool faults_remainder(i64, i64 b) { return b == 0; }
DEVICE bool faults_index(i64 a, i64 b) { return a < -b || a >= b; }
BINARY(i64, index, faults_index(a, b) ? 0 : a < 0 ? a + b : a)
DEVICE i64 op_pow(i64 a, i64 b) {
  if (b < 0 && a != 1 && a != -1) return 0;
  u64 power = 1, factor = a;
  for (u64 rest = b; rest != 0; rest >>= 1, factor *= factor) power *= rest % 2 ? factor : 1;
  return power;
}
DEVICE unsigned Scramble(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}
BINARY(float, random, (Scramble(Scramble(__float_as_uint(a) + 1) + __float_as_uint(b)) >> 8) * 0x1p-24f)
DEVICE float op_round_f16(float a) {
  asm("{ .reg .b16 h; cvt.rn.f16.f32 h, %0; cvt.f32.f16 %0, h; }" : "+f"(a));
  return a;
}
DEVICE unsigned PackBF16(float low, float high) {
  unsigned both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
UNARY(float, round_bf16, __uint_as_float(PackBF16(0.f, a)))
DEVICE i64 op_to_integer(float a) { return fabsf(a) < 0x1p63f ? (i64)a : (i64)(1ULL << 63); }
DEVICE float op_to_float(i64 a) { return a; }
template <class T> DEVICE float op_less(T a, T b) { return a < b; }
template <class T> DEVICE float op_less_or_equal(T a, T b) { return a <= b; }
template <class T> DEVICE float op_equal(T a, T b) { return a == b; }
template <class T> DEVICE T op_select(float a, T b, T c) { return a != 0 ? b : c; }

template <class T> DEVICE T FromLane(T own, int apart) { return __shfl_xor_sync(~0u, own, apart); }

// A warp's 16 places by 8 terms, each as a TF32 and a rest. An infinity or a NaN lies in the rest.
struct Inputs {
  unsigned high[4], low[4];
  __device__ __forceinline__ void Set(int at, float x) {
    high[at] = __float_as_uint(fminf(fmaxf(x, -0x1p127f), 0x1p127f)) + 0x1000 & 0xffffe000;
    low[at] = __float_as_uint(x - __uint_as_float(high[at]));
  }
};

// Adds their product with 8 outputs' weights, which are split likewise. The tensor cores round
// towards zero, so the running sum stays outside them.
DEVICE void MultiplyAdd(float (&sums)[4], const Inputs& x, uint4 weights) {
  float own[4] = {};
#define MMA(a, b0, b1)                                                             \
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, "         \
      "{%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                     \
      : "+f"(own[0]), "+f"(own[1]), "+f"(own[2]), "+f"(own[3])                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  MMA(x.low, weights.x, weights.y);
  MMA(x.high, weights.z, weights.w);
  MMA(x.high, weights.x, weights.y);
  for (int at = 0; at < 4; ++at) sums[at] += own[at];
}
)cuda";

}  // namespace rondo::engine::cuda

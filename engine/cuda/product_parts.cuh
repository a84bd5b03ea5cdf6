// What the two kernels of products share.
#pragma once

#include "engine/cuda/product.h"

namespace rondo::engine::cuda {

// A value as a TF32 and a rest, of which the tensor cores read a TF32's worth. Three products of
// such parts are as exact as one in f32. An infinity or a NaN lies in the rest.
__device__ __forceinline__ void Split(float value, uint32_t& high, uint32_t& low) {
  high = (__float_as_uint(fminf(fmaxf(value, -0x1p127f), 0x1p127f)) + 0x1000) & 0xffffe000;
  low = __float_as_uint(value - __uint_as_float(high));
}

__device__ __forceinline__ float Activated(graph::Op op, float x, float parameter) {
  using graph::Op;
  if (op == Op::kCopy) return x;
  if (op == Op::kSigmoid) return __fdividef(1, 1 + __expf(-x));
  if (op == Op::kTanh) return tanhf(x);
  return x >= 0 || x != x ? x : op == Op::kRelu ? 0 : parameter * (op == Op::kElu ? expm1f(x) : x);
}

__device__ __forceinline__ float* RowOf(const Rows& memory, int row) {
  return memory.data + (memory.rows ? memory.rows[row] : row) * memory.stride;
}

// These two take an index among the rows times the places. Past the end the last stands in.
__device__ __forceinline__ float* InputAt(const ProductArguments& all, int which, int group,
                                          int index) {
  const ProductOperand& operand = all.operands[which];
  index = min(index, all.rows * all.places - 1);
  return RowOf(operand.memory, index / all.places) + (operand.groups ? operand.groups[group] : 0) +
         (operand.places ? operand.places[index % all.places] : 0);
}

__device__ __forceinline__ float* OutputAt(const ProductArguments& all, int group, int index) {
  index = min(index, all.rows * all.places - 1);
  return RowOf(all.out, index / all.places) +
         (index % all.places * all.groups + group) * all.outputs;
}

// From Hopper on, a kernel begins while the one before it runs.
__device__ __forceinline__ void LetNextKernelBegin() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void AwaitLastKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace rondo::engine::cuda

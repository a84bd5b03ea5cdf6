// Hopper's products of a warpgroup, which is four neighbouring warps. They run in the background.
#pragma once

#include "kernels/cuda/ptx.cuh"

namespace rondo::cuda::ptx {

// A matrix in shared memory that is made of cores: 8 rows of 16 bytes each, with no gaps. The two
// strides are the bytes between neighbouring cores.
__device__ inline uint64_t DescribeCores(Shared first, int along_depth, int along_rows) {
  return (first & 0x3ffff) >> 4 | uint64_t(along_depth >> 4) << 16 |
         uint64_t(along_rows >> 4) << 32;
}

// Comes between any other use of a product's registers and the product.
__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all that are committed, which give these sums.
template <int kCount>
__device__ inline void AwaitProducts(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

#define RONDO_EIGHT(at)                                                            \
  "+f"(d[at]), "+f"(d[at + 1]), "+f"(d[at + 2]), "+f"(d[at + 3]), "+f"(d[at + 4]), \
      "+f"(d[at + 5]), "+f"(d[at + 6]), "+f"(d[at + 7])

// d (64 x kColumns) = a (64 x 8) b', plus d where it `adds`. Both are TF32, and each warp holds 16
// rows of a and of d as it would for mma.
template <int kColumns>
__device__ inline void MultiplyTf32(float* d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  static_assert(kColumns == 32 || kColumns == 64);
  if constexpr (kColumns == 32) {
    asm volatile(
        "{ .reg .pred adds; setp.ne.b32 adds, %21, 0;"
        "  wgmma.mma_async.sync.aligned.m64n32k8.f32.tf32.tf32"
        "  {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15},"
        "  {%16,%17,%18,%19}, %20, adds, 1, 1; }"
        : RONDO_EIGHT(0), RONDO_EIGHT(8)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
  } else {
    asm volatile(
        "{ .reg .pred adds; setp.ne.b32 adds, %37, 0;"
        "  wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32"
        "  {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "   %16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31},"
        "  {%32,%33,%34,%35}, %36, adds, 1, 1; }"
        : RONDO_EIGHT(0), RONDO_EIGHT(8), RONDO_EIGHT(16), RONDO_EIGHT(24)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
  }
}

#undef RONDO_EIGHT

}  // namespace rondo::cuda::ptx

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

// A matrix in shared memory with rows of 128 bytes, as the copy engine swizzles them.
__device__ inline uint64_t DescribeSwizzled(Shared first) {
  return DescribeCores(first, 16, 8 * 128) | uint64_t{1} << 62;
}

// Comes between any other use of a product's registers and the product.
__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all commits but the last few.
template <int kPending>
__device__ inline void AwaitProductsBut() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving any use of these sums across this point.
template <typename Sum, int kCount>
__device__ inline void Pin(Sum (&sums)[kCount]) {
#pragma unroll
  for (Sum& sum : sums) {
    if constexpr (std::is_same_v<Sum, float>) {
      asm volatile("" : "+f"(sum)::"memory");
    } else {
      asm volatile("" : "+r"(sum)::"memory");
    }
  }
}

// Waits for all that are committed, which give these sums.
template <int kCount>
__device__ inline void AwaitProducts(float (&sums)[kCount]) {
  AwaitProductsBut<0>();
  Pin(sums);
}

#define RONDO_EIGHT(c, at)                                                                      \
  c(d[at]), c(d[at + 1]), c(d[at + 2]), c(d[at + 3]), c(d[at + 4]), c(d[at + 5]), c(d[at + 6]), \
      c(d[at + 7])
#define RONDO_SUMS_32(c) RONDO_EIGHT(c, 0), RONDO_EIGHT(c, 8)
#define RONDO_SUMS_64(c) RONDO_SUMS_32(c), RONDO_EIGHT(c, 16), RONDO_EIGHT(c, 24)
#define RONDO_SUMS_96(c) RONDO_SUMS_64(c), RONDO_EIGHT(c, 32), RONDO_EIGHT(c, 40)
#define RONDO_SUMS_128(c) RONDO_SUMS_96(c), RONDO_EIGHT(c, 48), RONDO_EIGHT(c, 56)
#define RONDO_LIST_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define RONDO_LIST_64 \
  RONDO_LIST_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define RONDO_LIST_96 \
  RONDO_LIST_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define RONDO_LIST_128 \
  RONDO_LIST_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// d (64 x kColumns) = a (64 x 8) b', plus d where it `adds`. Both are TF32, and each warp holds 16
// rows of a and of d as it would for mma.
template <int kColumns>
__device__ inline void MultiplyTf32(float* d, const uint32_t (&a)[4], uint64_t b, bool adds) {
  static_assert(kColumns == 32 || kColumns == 64);
  if constexpr (kColumns == 32) {
    asm volatile(
        "{ .reg .pred adds; setp.ne.b32 adds, %21, 0;"
        "  wgmma.mma_async.sync.aligned.m64n32k8.f32.tf32.tf32"
        "  {" RONDO_LIST_32
        "},"
        "  {%16,%17,%18,%19}, %20, adds, 1, 1; }"
        : RONDO_SUMS_32("+f")
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
  } else {
    asm volatile(
        "{ .reg .pred adds; setp.ne.b32 adds, %37, 0;"
        "  wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32"
        "  {" RONDO_LIST_64
        "},"
        "  {%32,%33,%34,%35}, %36, adds, 1, 1; }"
        : RONDO_SUMS_64("+f")
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}));
  }
}

// d (64 x 2 kCount) += a b', where both are described in shared memory and 32 bytes deep.
template <typename Element, typename Sum, int kCount>
__device__ inline void MultiplyShared(Sum (&d)[kCount], uint64_t a, uint64_t b) {
#define RONDO_PRODUCT(n, form, factors, c)                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n form " {" RONDO_LIST_##n "}, " factors ";" \
               : RONDO_SUMS_##n(c)                                                               \
               : "l"(a), "l"(b))
#define RONDO_WIDTH(n, factors)                                              \
  if constexpr (2 * kCount == n && std::is_same_v<Element, int8_t>) {        \
    RONDO_PRODUCT(n, "k32.s32.s8.s8", factors ", 1", "+r");                  \
  } else if constexpr (2 * kCount == n && std::is_same_v<Element, __half>) { \
    RONDO_PRODUCT(n, "k16.f32.f16.f16", factors ", 1, 1, 1, 0, 0", "+f");    \
  } else if constexpr (2 * kCount == n) {                                    \
    RONDO_PRODUCT(n, "k16.f32.bf16.bf16", factors ", 1, 1, 1, 0, 0", "+f");  \
  }
  static_assert(kCount % 16 == 0 && kCount <= 64);
  RONDO_WIDTH(32, "%16, %17")
  RONDO_WIDTH(64, "%32, %33")
  RONDO_WIDTH(96, "%48, %49")
  RONDO_WIDTH(128, "%64, %65")
#undef RONDO_WIDTH
#undef RONDO_PRODUCT
}

}  // namespace rondo::cuda::ptx

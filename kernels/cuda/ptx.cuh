// Every PTX instruction that the kernels use, each behind a name.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#if __CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "Build Hopper as 90a."
#endif

namespace rondo::cuda::ptx {

#if __CUDA_ARCH__ == 900
inline constexpr bool kHopper = true;
#define RONDO_ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool kHopper = false;
#define RONDO_ON_HOPPER(...)
#endif

// An address in a block's shared memory, or in its cluster's.
using Shared = uint32_t;

__device__ inline Shared AddressOf(const void* pointer) {
  return static_cast<Shared>(__cvta_generic_to_shared(pointer));
}

// The start of what the launch gave the block.
__device__ inline Shared SharedMemory() {
  extern __shared__ uint4 memory[];
  return AddressOf(memory);
}

// The compiler likes to load or compute a value again just where it is needed, which puts that on
// the path between two barriers. It must keep what Kept returns, which is the same in all of a
// warp. It must have what Now returns before it goes on.
template <typename T>
__device__ inline T Kept(T value) {
  return __shfl_sync(~0U, value, 0);
}

__device__ inline Shared Now(Shared value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <typename T>
__device__ inline T* Now(T* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Without Now, nvcc 13.0 may never finish working out where such a reference points.
template <typename T>
__device__ inline T& At(Shared address) {
  return *static_cast<T*>(__cvta_shared_to_generic(Now(address)));
}

__device__ inline uint2 LoadWords(Shared address) {
  uint2 words;
  asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "r"(address)
               : "memory");
  return words;
}

// Relative error 2^-11.
__device__ inline float FastTanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// These two are within 2 ulp, and flush what is below 2^-126 to zero.
__device__ inline float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float Reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Four 8 x 8 matrices of 16-bit elements. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline uint4 LoadMatrices(Shared row) {
  uint4 f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
               : "r"(row)
               : "memory");
  return f;
}

// d (16 x 8, f32) += a (16 x 16) b (16 x 8), as a warp's fragments. Turing has no such product.
template <typename Element>
__device__ inline void MultiplyAdd(float (&d)[4], const uint4& a, uint32_t b0, uint32_t b1) {
#define RONDO_MMA(type)                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Element, __half>) {
    RONDO_MMA("f16");
  } else {
    RONDO_MMA("bf16");
  }
#endif
#undef RONDO_MMA
}

// The same for four rows in each quad of lanes, over a depth of 32. The order along the depth is
// free where both factors share it, so a lane has 8 neighbours of each, as they lie in memory.
template <typename Element>
__device__ inline void MultiplyQuad(float (&d)[2][4], const uint4 (&rows)[4], const uint4& b) {
#pragma unroll
  for (int m = 0; m < 2; ++m) {
    const uint4 &upper = rows[2 * m], &lower = rows[2 * m + 1];
    MultiplyAdd<Element>(d[m], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    MultiplyAdd<Element>(d[m], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
  }
}

// One of a block's barriers, which opens once `threads` have come. Only Sync waits for that.
__device__ inline void Sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void Arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// From global to shared memory, in the background.
template <typename T>
__device__ inline void CopyAsync(T* to, const T* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(AddressOf(to)), "l"(from),
               "n"(sizeof(T))
               : "memory");
#endif
}

// Ends a group of this thread's background copies.
__device__ inline void CommitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most `kPending` groups are left.
template <int kPending>
__device__ inline void AwaitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Brings a line of global memory into the L2 cache.
__device__ inline void Prefetch(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// A packet in global memory, which every block sees whole or not at all.
__device__ inline void StorePacket(uint4* to, uint4 v) {
  asm volatile(
      "{ .reg .b64 low, high; .reg .b128 all; mov.b64 low, {%1,%2}; mov.b64 high, {%3,%4};"
      "  mov.b128 all, {low,high}; st.relaxed.gpu.global.b128 [%0], all; }" ::"l"(to),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}

__device__ inline uint4 LoadPacket(const uint4* from) {
  uint4 v;
  asm volatile(
      "{ .reg .b64 low, high; .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%4];"
      "  mov.b128 {low,high}, all; mov.b64 {%0,%1}, low; mov.b64 {%2,%3}, high; }"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
      : "l"(from)
      : "memory");
  return v;
}

// A thread that reads the new count sees all writes that this one has made or waited for.
__device__ inline void CountAndRelease(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ inline int LoadAndAcquire(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// The rest do nothing on other GPUs than Hopper.

// d (16 x 8) += a (16 x 8) b (8 x 8). Of each factor's f32, it takes only the bits of kTf32Bits.
inline constexpr uint32_t kTf32Bits = 0xffffe000;

__device__ inline void MultiplyAddTf32(float (&d)[4], const uint4& a, uint32_t b0, uint32_t b1) {
  RONDO_ON_HOPPER(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+f"(d[0]),
      "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0),
      "r"(b1));
}

// Each of four neighbouring warps changes its registers for each thread to this many.
template <int kRegisters>
__device__ inline void TakeRegisters() {
  RONDO_ON_HOPPER("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void GiveUpRegisters() {
  RONDO_ON_HOPPER("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// True in one lane of the warp, all of whose lanes ask.
__device__ inline bool IsElected() {
  int elected = 0;
  RONDO_ON_HOPPER(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// The same place in the block of the cluster with that rank.
__device__ inline Shared InBlock(Shared address, int rank) {
  RONDO_ON_HOPPER("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Waits for every thread of the cluster that has not exited, and makes their writes visible.
__device__ inline void SyncCluster() {
  RONDO_ON_HOPPER("barrier.cluster.arrive; barrier.cluster.wait;" :: : "memory");
}

// A barrier whose phase ends when that many threads have arrived, and so have any bytes that they
// announced.
__device__ inline void InitBarrier(Shared barrier, int threads = 1) {
  RONDO_ON_HOPPER("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void ArriveAt(Shared barrier) {
  RONDO_ON_HOPPER("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The same at the barrier's place in the block of the cluster with that rank.
__device__ inline void ArriveInBlock(Shared barrier, int rank) {
  RONDO_ON_HOPPER(
      "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(InBlock(barrier, rank)) : "memory");
}

__device__ inline void ExpectBytes(Shared barrier, int bytes) {
  RONDO_ON_HOPPER("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
                  "r"(bytes) : "memory");
}

__device__ inline void WaitForPhase(Shared barrier, int parity) {
  RONDO_ON_HOPPER(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
      "  @!done bra again; }" ::"r"(barrier),
      "r"(parity) : "memory");
}

// Orders the writes to shared memory that this thread has made or waited for before later bulk
// copies.
__device__ inline void FenceForBulkCopy() {
  RONDO_ON_HOPPER("fence.proxy.async.shared::cta;" :: : "memory");
}

// The same for global memory too.
__device__ inline void FenceForBulkLoad() { RONDO_ON_HOPPER("fence.proxy.async;" :: : "memory"); }

// From this block to another of the cluster, whose `barrier` counts the bytes.
__device__ inline void BulkCopy(Shared to, Shared from, int bytes, Shared barrier) {
  RONDO_ON_HOPPER(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
      "[%0], [%1], %2, [%3];" ::"r"(to),
      "r"(from), "r"(bytes), "r"(barrier) : "memory");
}

// The same from global memory, to this block.
__device__ inline void BulkLoad(Shared to, const void* from, int bytes, Shared barrier) {
  RONDO_ON_HOPPER(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// Waits for a count, and then sees what was released with it, in later bulk loads too.
__device__ inline void AwaitCount(const int* counter, int least) {
  int count;
  do {
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  } while (count < least);
  RONDO_ON_HOPPER("fence.acquire.gpu; fence.proxy.async.global;" :: : "memory");
}

// A box of the matrix that a tensor map describes, to the same place in the first `blocks` blocks
// of the cluster. What lies outside the matrix becomes zero.
__device__ inline void LoadBox(Shared to, const void* map, int column, int row, Shared barrier,
                               int blocks) {
#define RONDO_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if (blocks == 1) {
    RONDO_ON_HOPPER(RONDO_BOX " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(map), "r"(column),
                    "r"(row), "r"(barrier) : "memory");
  } else {
    RONDO_ON_HOPPER(RONDO_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                    "l"(map), "r"(column), "r"(row), "r"(barrier),
                    "h"(uint16_t((1 << blocks) - 1)) : "memory");
  }
#undef RONDO_BOX
}

// The same to this block, from five dimensions. It begins at zero in all but these two.
__device__ inline void LoadBoxOfFive(Shared to, const void* map, int first, int third,
                                     Shared barrier) {
  RONDO_ON_HOPPER(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %5, %3, %5, %5}], [%4];" ::"r"(to),
      "l"(map), "r"(first), "r"(third), "r"(barrier), "r"(0) : "memory");
}

#undef RONDO_ON_HOPPER

}  // namespace rondo::cuda::ptx

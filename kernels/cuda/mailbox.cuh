// Packets that pass between blocks through global memory.
//
// A packet's lowest bit tells it from the one that it replaces, so that no fence or flag has to
// follow it. One value in each packet loses its last bit to that.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/recurrence.h"

namespace rondo::cuda::mailbox {

__device__ inline uint32_t Tag(int turn) { return turn >> 1 & 1; }

// Each of `threads` calls it, with its own number.
__device__ inline void Post(ptx::Shared from, uint4* to, int packets, int turn, int own,
                            int threads) {
#pragma unroll 1
  for (int i = own; i < packets; i += threads) {
    uint4 packet = ptx::At<uint4>(from + i * kPacketBytes);
    packet.x = (packet.x & ~1U) | Tag(turn);
    ptx::StorePacket(to + i, packet);
  }
}

// Loads that come before the stores only hold those up.
__device__ inline void AwaitFlight(uint32_t posted_at) {
  constexpr uint32_t kFlightCycles = 280;
  while (uint32_t(clock() - posted_at) < kFlightCycles) {
  }
}

// It loads all again until all have come. Loading only the missing ones would make each wait for
// the one before. Those past the end are loaded too, and not looked at.
template <int kThreads, int kCount>
__device__ void PollSome(const uint4* from, ptx::Shared to, int left, int turn) {
  uint4 got[kCount];
  uint32_t stale = 0;
  do {
#pragma unroll
    for (int i = 0; i < kCount; ++i) got[i] = ptx::LoadPacket(from + i * kThreads);
    stale = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) stale |= i * kThreads < left ? got[i].x ^ Tag(turn) : 0;
  } while ((stale & 1) != 0);
  uint4* packets = &ptx::At<uint4>(to);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    got[i].x &= ~1U;
    if (i * kThreads < left) packets[i * kThreads] = got[i];
  }
}

// This leaves a thread's packets in shared memory, without their tags. They lie kThreads apart, and
// `left` of all `packets` lie from the thread's first to the end.
template <int kThreads, int kCount = 1>
__device__ void Poll(const uint4* from, ptx::Shared to, int packets, int left, int turn) {
  if constexpr (kCount * kThreads < kWidestPoll) {
    if (packets > kCount * kThreads)
      return Poll<kThreads, 2 * kCount>(from, to, packets, left, turn);
    PollSome<kThreads, kCount>(from, to, left, turn);
  } else {
#pragma unroll 1
    for (; left > 0; left -= kWidestPoll, from += kWidestPoll, to += kWidestPoll * kPacketBytes)
      PollSome<kThreads, kCount>(from, to, left, turn);
  }
}

}  // namespace rondo::cuda::mailbox

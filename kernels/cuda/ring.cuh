// Slots of shared memory that the copy engine fills and a warpgroup empties, in turn. A slot's
// `full` barrier waits for its bytes, and its `empty` one for the warps that read it.
#pragma once

#include "kernels/cuda/ptx.cuh"

namespace rondo::cuda {

// Each thread has a position of its own.
class Ring {
 public:
  static constexpr int kBarrierBytes = 16;  // For each slot.

  __device__ Ring(ptx::Shared slots, int slot_bytes, int stages, ptx::Shared barriers)
      : slots_(slots), barriers_(barriers), slot_bytes_(slot_bytes), stages_(stages) {}

  __device__ void Initialize(int readers) const {
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      ptx::InitBarrier(barriers_ + stage * kBarrierBytes);
      ptx::InitBarrier(barriers_ + stage * kBarrierBytes + 8, readers);
    }
  }

  __device__ ptx::Shared slot() const { return slots_ + stage_ * slot_bytes_; }
  __device__ ptx::Shared full() const { return barriers_ + stage_ * kBarrierBytes; }
  __device__ ptx::Shared empty() const { return full() + 8; }

  // Waits until the slot is empty, and announces its next bytes.
  __device__ void Reserve() const {
    ptx::WaitForPhase(empty(), lap_ ^ 1);
    ptx::ExpectBytes(full(), slot_bytes_);
  }
  // The slot's contents of the lap before must have arrived, or this would take them for the new.
  __device__ void Await() const { ptx::WaitForPhase(full(), lap_); }

  __device__ void Advance() {
    if (++stage_ == stages_) stage_ = 0, lap_ ^= 1;
  }
  __device__ void Skip(unsigned count) {
    lap_ ^= (stage_ + count) / stages_ & 1;
    stage_ = (stage_ + count) % stages_;
  }

 private:
  const ptx::Shared slots_, barriers_;
  const unsigned slot_bytes_, stages_;
  unsigned stage_ = 0, lap_ = 0;
};

}  // namespace rondo::cuda

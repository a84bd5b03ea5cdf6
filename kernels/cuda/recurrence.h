// The recurrence kernels, as the host launches them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/geometry.h"

namespace rondo::cuda {

// One direction's memory. U is the padded hidden size, H the real one, and S the slots of a unit.
struct Direction {
  const void* weights;  // Recurrent, as weights.h lays them out for the kernel and the pass.
  // [token][U][S], in the precision, or in f32 where S is 1. Forward reads the input product, and
  // for a tape leaves the gates, in f16 if narrow. Backward turns those into their gradients, of
  // its operand's type.
  void* slots;
  float* carried;  // [token][U], on the tape: an LSTM's c or a GRU's h from before the step.
  float* h;        // [sequence][H]: the state, or backward its gradient. Advanced in place.
  float* c;        // The same, for an LSTM.

  // Forward.
  const float* bias;  // [U][S].
  void* y;            // [token][H], in the precision.
  // [token][phase][U]: each turn's operand, in backward's type for it. Null for no tape.
  void* operands;

  // Backward.
  const float* dy;  // [token][H].
  float* dbias;     // [row][U][S], added to: its rows sum to the gradient. Or null.
};

struct Recurrence {
  Problem problem;
  int hidden;
  int batch;
  int steps;
  int direction_count;
  Direction directions[2];
};

// All of a window's turns in one launch, for the sequences from `first_rank` on.
struct PersistentArguments {
  Recurrence recurrence;
  Geometry geometry;
  const int32_t* offsets;  // Each step's first token, and the end. Null where none ends early.
  int first_rank;
  void* mailbox;  // For Exchange::kGrid: MailboxBytes for each team, with every bit set.
};

// In packets. The mailbox has this much to spare at its end.
inline constexpr int kWidestPoll = 8 * kCellThreads;

// In packets: a cache line for each tile's counter, before its two copies of each operand.
inline constexpr int kCounterPackets = 8;

constexpr int64_t MailboxBytes(const Geometry& at) {
  return at.tiles *
         (int64_t{2} * at.blocks * at.slice_bytes + int64_t{kCounterPackets} * kPacketBytes);
}

// It takes PersistentArguments, on a grid of (teams * blocks, directions) blocks.
const void* PersistentKernel(const Problem& problem);

// The same with a block for each sequence, for a small problem that HasNarrowQuads.
struct SoloArguments {
  Recurrence recurrence;
  const int32_t* offsets;
};

cudaError_t LaunchSolo(const SoloArguments& arguments, cudaStream_t stream);

// One step with its input product, for a problem that HasNarrowQuads.
struct SingleArguments {
  Recurrence recurrence;
  int units;  // In a block: 16 or 32.
  int inputs;
  struct Input {
    const void* x;  // [sequence][stride].
    int64_t stride;
    const void* weights;  // [U][S][inputs].
  } directions[2];
};

// It takes SingleArguments, on a grid of (units, sequences, directions). All units are one cluster.
const void* SingleKernel(const Problem& problem);
inline constexpr int kSingleThreads = 512;

// The cell's part of one turn, after cuBLAS's product. Turn -1 only writes the first operand.
struct TurnArguments {
  Recurrence recurrence;  // Of one direction.
  int turn;
  int first_token;    // Of the turn's step.
  int running;        // The sequences that have that step.
  int summed;         // The sequences that have sums. The others' are zero.
  const float* sums;  // [sequence][filled rows].
  void* operand;      // [sequence][depth].
  float4* states;     // [sequence][U], from turn to turn.
};

cudaError_t LaunchTurn(const TurnArguments& arguments, cudaStream_t stream);

}  // namespace rondo::cuda

// The products of the fused step's kernel, a tile to a block.
//
// A small tile has few rows and sequences, so that a small batch keeps every block busy. Its warps
// share out the depth, and read 16-bit factors straight from global memory. In a large tile each
// warp has its own rows and sequences. Factors in shared memory lie in pieces of 16 bytes, whose
// order within a row changes from row to row, so that a warp's loads spread over the banks.
#pragma once

#include <cuda_pipeline.h>

#include "kernels/cuda/cells.cuh"
#include "kernels/cuda/geometry.h"
#include "kernels/cuda/stages.h"

namespace rondo::cuda::stages {

constexpr int kWarps = Stages::kThreads / kWarp;
constexpr int kQuads = Stage::kGrain / 4;  // Four neighbouring rows are a gated unit's slots.
constexpr int kGroups = Stages::kTileSequences / 8;
static_assert(Stages::kTileSequences == Stage::kGrain);
static_assert(kQuads * Stages::kTileSequences == Stages::kThreads);

constexpr int kLarge = 128;  // A large tile's rows, and its sequences.
constexpr int kSlices = 4;   // Of kGrain along the depth, that are on their way at once.

// The spare quads spread a warp's stores over the banks.
struct TileMemory {
  union {
    Four parts[kWarps][Stages::kTileSequences][kQuads + 1];  // Each warp's sums for a small tile.
    struct {
      float4 weights[Stage::kGrain][8], operand[Stages::kTileSequences][8];
    } wide[kWarps];
    struct {
      uint4 weights[kLarge][4], operand[kLarge][4];
    } slices[kSlices];
    Four sums[kLarge][kLarge / 4 + 1];  // Of a large tile, by sequence.
  };
  // Of a large tile's sequences, for whoever uses the sums.
  float carried[kLarge][kLarge / 4];
  StepRow rows[kLarge];
};
static_assert(sizeof(TileMemory) <= Stages::kSharedBytes);

__device__ inline int Lane() { return threadIdx.x % kWarp; }

struct Tile {
  int row, first_sequence, sequences;
};

// A lane's sums are those of one quad, for two neighbouring sequences in each group of 8. They lie
// as the tensor cores give them.
struct Sums {
  __device__ static int quad() { return Lane() / 4; }
  __device__ static int SequenceOf(int group, int side) {
    return group * 8 + Lane() % 4 * 2 + side;
  }
  __device__ float& at(int group, int side, int row) {
    return d[group][row / 2][row % 2 * 2 + side];
  }

  float d[kGroups][2][4] = {};
};

// Sequences past the tile's last repeat that one.
template <typename T>
__device__ const T* OperandOf(const Stage& stage, const Tile& tile, int sequence) {
  return stage.operand.row<T>(tile.first_sequence + min(sequence, tile.sequences - 1));
}

// These two add the products over kGrain of the depth, from `depth` on.
template <typename Element>
__device__ void AddNarrow(const Stage& stage, const Tile& tile, int depth, Sums& sums) {
  depth += Lane() % 4 * 8;
  uint4 w[4], v[kGroups];
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    w[r] = __ldg(reinterpret_cast<const uint4*>(
        stage.weights.row<Element>(tile.row + Sums::quad() * 4 + r) + depth));
  }
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    v[group] = *reinterpret_cast<const uint4*>(
        OperandOf<Element>(stage, tile, group * 8 + Lane() / 4) + depth);
  }
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
    ptx::MultiplyQuad<Element>(sums.d[group], w, v[group]);
}

__device__ inline void AddWide(const Stage& stage, const Tile& tile, int depth, Sums& sums,
                               TileMemory& memory) {
  auto& own = memory.wide[threadIdx.x / kWarp];
  const int piece = Lane() % 8;
  __syncwarp();  // The last factors have been read.
#pragma unroll
  for (int row = Lane() / 8; row < Stage::kGrain; row += kWarp / 8) {
    __pipeline_memcpy_async(&own.weights[row][piece ^ row / 4],
                            stage.weights.row(tile.row + row) + depth + piece * 4, 16);
    if (row / 8 * 8 >= tile.sequences) continue;
    __pipeline_memcpy_async(&own.operand[row][piece ^ row / 2 % 4],
                            OperandOf<float>(stage, tile, row) + depth + piece * 4, 16);
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncwarp();
#pragma unroll 1
  for (int k = 0; k < 8; ++k) {
    float4 w[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) w[r] = own.weights[Sums::quad() * 4 + r][k ^ Sums::quad()];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group * 8 >= tile.sequences) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int side = i / 4, r = i % 4;
        const float4 v = own.operand[Sums::SequenceOf(group, side)][k ^ Lane() % 4];
        float& sum = sums.at(group, side, r);
        sum = fmaf(w[r].w, v.w, fmaf(w[r].z, v.z, fmaf(w[r].y, v.y, fmaf(w[r].x, v.x, sum))));
      }
    }
  }
}

// The whole block calls it. Thread t gets quad t % kQuads of sequence t / kQuads, with its bias.
template <typename Element>
__device__ Four Multiply(const Stage& stage, const Tile& tile, TileMemory& memory) {
  auto& parts = memory.parts;
  const int warp = threadIdx.x / kWarp;
  Four total = reinterpret_cast<const Four*>(stage.bias + tile.row)[threadIdx.x % kQuads];
  Sums sums;
  __syncthreads();  // The last tile's memory has been read.
  for (int depth = warp * Stage::kGrain; depth < stage.weights.columns;
       depth += kWarps * Stage::kGrain) {
    if constexpr (sizeof(Element) == 2) {
      if (stage.layer != Stage::kLinear) {
        AddNarrow<Element>(stage, tile, depth, sums);
        continue;
      }
    }
    AddWide(stage, tile, depth, sums, memory);
  }
  __syncthreads();  // The factors have been read.
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    const auto at = [&](int row) { return sums.at(i / 2, i % 2, row); };
    parts[warp][Sums::SequenceOf(i / 2, i % 2)][Sums::quad()] = {at(0), at(1), at(2), at(3)};
  }
  __syncthreads();
#pragma unroll
  for (const auto& part : parts) total += part[threadIdx.x / kQuads][threadIdx.x % kQuads];
  return total;
}

// A warp has half of the rows, and a quarter of the sequences.
template <typename Element>
class LargeTile {
 public:
  __device__ explicit LargeTile(TileMemory& memory) : memory_(memory) {}

  // The whole block calls it, once nothing reads the memory. It leaves `TileMemory::sums`, and any
  // asynchronous copies from before have ended too.
  __device__ void Multiply(const Stage& stage, const Tile& tile) {
    const int slices = stage.weights.columns / Stage::kGrain;
    Aim(stage, tile);
    for (int slice = 0; slice < kSlices - 1; ++slice) Fetch(slice, slice < slices);
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice) {
      __pipeline_wait_prior(kSlices - 2);
      __syncthreads();  // This slice has come, and the one before has been read.
      Fetch(slice + kSlices - 1, slice + kSlices - 1 < slices);
      Add(slice);
    }
    __syncthreads();  // The last slice has been read.
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      const int part = i / (2 * kGroups), group = i / 2 % kGroups, side = i % 2;
      const auto at = [&](int row) { return sums_[part].at(group, side, row); };
      memory_.sums[first_sequence() + Sums::SequenceOf(group, side)]
                  [first_row() / 4 + part * kQuads + Sums::quad()] = {at(0), at(1), at(2), at(3)};
    }
    __syncthreads();
  }

 private:
  static constexpr int kRowsAtOnce = Stages::kThreads / 4, kFetches = kLarge / kRowsAtOnce;

  __device__ static int Piece(int row, int piece) { return piece ^ row / 2 % 4; }
  __device__ static int first_row() { return threadIdx.x / kWarp % 2 * (kLarge / 2); }
  __device__ static int first_sequence() { return threadIdx.x / (2 * kWarp) * (kLarge / 4); }

  // Within each kGrain of the weights' rows, those that a warp reads together lie together. Rows
  // past the stage's last repeat that one.
  __device__ void Aim(const Stage& stage, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      const int at = i * kRowsAtOnce + threadIdx.x / 4, depth = threadIdx.x % 4 * 8;
      const int row = at / Stage::kGrain * Stage::kGrain + at % kQuads * 4 + at / kQuads % 4;
      weights_[i] =
          stage.weights.row<Element>(min(tile.row + row, int(stage.weights.rows) - 1)) + depth;
      operand_[i] = OperandOf<Element>(stage, tile, at) + depth;
    }
  }

  __device__ void Fetch(int slice, bool exists) {
    auto& to = memory_.slices[slice % kSlices];
#pragma unroll
    for (int i = 0; exists && i < kFetches; ++i) {
      const int at = i * kRowsAtOnce + threadIdx.x / 4, piece = Piece(at, threadIdx.x % 4);
      __pipeline_memcpy_async(&to.weights[at][piece], weights_[i] + slice * Stage::kGrain, 16);
      __pipeline_memcpy_async(&to.operand[at][piece], operand_[i] + slice * Stage::kGrain, 16);
    }
    __pipeline_commit();
  }

  __device__ void Add(int slice) {
    const auto& from = memory_.slices[slice % kSlices];
    const int matrix = Lane() / 8, line = Lane() % 8;
    uint4 v[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      v[group] = ptx::LoadMatrices(
          ptx::AddressOf(&from.operand[first_sequence() + group * 8 + line][Piece(line, matrix)]));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, part = i / 2 % 2, m = i % 2;
      const int row = first_row() + part * Stage::kGrain + (2 * m + matrix % 2) * kQuads + line;
      const uint4 w =
          ptx::LoadMatrices(ptx::AddressOf(&from.weights[row][Piece(line, 2 * half + matrix / 2)]));
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4& b = v[group];
        ptx::MultiplyAdd<Element>(sums_[part].d[group][m], w, half ? b.z : b.x, half ? b.w : b.y);
      }
    }
  }

  TileMemory& memory_;
  const Element *weights_[kFetches], *operand_[kFetches];
  Sums sums_[2];
};

}  // namespace rondo::cuda::stages

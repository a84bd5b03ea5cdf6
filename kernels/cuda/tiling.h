// How the tiled kernel cuts a recurrence up. Both the host and nvcc read this.
#pragma once

#include <array>
#include <span>

#include "kernels/cuda/geometry.h"

namespace rondo::cuda {

inline constexpr int kWarpgroup = 4 * kWarp;
inline constexpr int kTiledThreads = 3 * kWarpgroup;
inline constexpr int kSliceBytes = 128;  // Of each row's depth, which are multiplied at a time.
inline constexpr int kMaxStages = 24;    // In a ring.
inline constexpr int kWarpRows = 16;     // Of a product.
inline constexpr int kProductRows = 4 * kWarpRows;
inline constexpr int kQuadUnits = 4 * kUnitGroup;  // Four neighbouring lanes have a group each.
inline constexpr int kSwizzledRows = 8;            // Shared memory is filled in multiples of these.

// Sequences by hidden units.
struct Tile {
  int rows;
  int units;
};

// The sums that the tensor cores keep for a unit.
constexpr int ColumnsPerUnit(const Problem& problem) {
  return problem.pass == Pass::kForward ? Gates(problem.cell) : 1;
}

inline constexpr auto kGatedTiles = std::to_array<Tile>({{128, 32}, {64, 32}});
inline constexpr auto kPlainTiles = std::to_array<Tile>({{128, 64}, {64, 128}, {64, 64}, {64, 32}});

constexpr std::span<const Tile> TilesOf(const Problem& problem) {
  if (ColumnsPerUnit(problem) > 1) return kGatedTiles;
  return kPlainTiles;
}

// An LSTM's recurrent weights multiply the gradients of all its slots.
constexpr bool OperandIsOnTape(Cell cell, Pass pass) {
  return cell == Cell::kLstm && pass == Pass::kBackward;
}

constexpr int SlicesOf(int depth, DType type) {
  return (depth * static_cast<int>(SizeOf(type)) + kSliceBytes - 1) / kSliceBytes;
}

// A band is a tile's sequences with all their units. The blocks take tiles in turn: those of a
// band, band after band, and turn after turn.
struct Tiling {
  int tile;     // An index of TilesOf.
  int across;   // Tiles in a band. A multiple of `sharers`.
  int blocks;   // For each direction. A multiple of `sharers`, and of `across` if any are resident.
  int sharers;  // Blocks in a cluster. Each loads a part of the band's rows for them all.
  int rows;     // Those of a tile that are loaded, which are fewer in a small batch.

  int input_slices;  // Zero where the input product comes before the kernel.
  int state_slices;
  int resident;  // Slices of the recurrent weights that stay in shared memory.
  int row_stages, weight_stages;
  int weight_bytes;  // Of a slice.
  bool has_scales;   // As int8 does. Each warpgroup has room for two jobs'.

  // Shared memory has these in a row, from an address that it first rounds up.
  static constexpr int kAlignment = kSwizzledRows * kSliceBytes;
  static constexpr int kBarrierBytes = 1024;
  static constexpr int kScalesBytes = 1536;
  constexpr int row_bytes() const { return rows * kSliceBytes; }
  constexpr int row_ring() const { return kBarrierBytes + (has_scales ? 4 * kScalesBytes : 0); }
  constexpr int weight_ring() const { return row_ring() + row_stages * row_bytes(); }
  constexpr int resident_weights() const { return weight_ring() + weight_stages * weight_bytes; }
  constexpr int shared_bytes() const {
    return kAlignment + resident_weights() + resident * weight_bytes;
  }
};

}  // namespace rondo::cuda

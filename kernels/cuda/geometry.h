// How the persistent kernel spreads a recurrence over the GPU. Both the host and nvcc read this.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "kernels/spec.h"

namespace rondo::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kProductWarps = 8;
inline constexpr int kCellThreads = 256;
inline constexpr int kBlockThreads = kProductWarps * kWarp + kCellThreads;
inline constexpr int kMaxTiles = 6;      // Each takes two of a block's 16 barriers.
inline constexpr int kMaxSteps = 1024;   // In a launch.
inline constexpr int kAhead = 4;         // The jobs by which loads from global memory lead.
inline constexpr int kPacketBytes = 16;  // The operand is stored and sent in packets.
inline constexpr int kUnitGroup = 8;     // Hidden units are padded to whole groups.

// The values that a unit has in the input product and on the tape. A GRU's n takes two.
constexpr int SlotsOf(Cell cell) { return Gates(cell) == 1 ? 1 : 4; }

// Either pass is: sums = weights x operand, then the cell turns sums into the next operand.
struct Problem {
  Cell cell;
  DType precision;
  Pass pass;
  int padded;  // Hidden units.

  // Gradients have no bounded range, so the narrow precisions both take them in bf16.
  constexpr DType operand_type() const {
    return pass == Pass::kBackward && precision == DType::kF16 ? DType::kBF16 : precision;
  }
  constexpr int sums_per_unit() const { return pass == Pass::kForward ? SlotsOf(cell) : 1; }
  constexpr int sends_per_unit() const { return pass == Pass::kForward ? 1 : Gates(cell); }
  constexpr int rows() const { return padded * sums_per_unit(); }
  // A GRU's third slot has no recurrent product, and a product in global memory leaves it out.
  constexpr bool has_gaps() const { return pass == Pass::kForward && IsGru(cell); }
  constexpr int filled_rows() const { return has_gaps() ? padded * Gates(cell) : rows(); }
  constexpr int depth() const { return padded * sends_per_unit(); }
  // A reset-before GRU takes two turns for a step.
  constexpr int phases() const { return cell == Cell::kGruResetBefore ? 2 : 1; }
  // Backward takes a last turn for the initial state's gradient.
  constexpr int turns(int steps) const { return steps * phases() + (pass == Pass::kBackward); }
};

// Forward's turn -1 and backward's last have step -1, which no sequence has.
constexpr int StepOfTurn(Pass pass, int phases, int turn, int steps) {
  const int taken = turn >> (phases - 1);
  return pass == Pass::kForward ? taken : steps - 1 - taken;
}

// Where a unit's nth value lies in the operand.
constexpr int OperandIndex(int unit, int sends, int nth = 0) {
  return (unit / kUnitGroup * sends + nth) * kUnitGroup + unit % kUnitGroup;
}

// The same for a product in global memory. In 16 bits, a unit's values lie side by side.
constexpr int FilledIndex(bool narrow, int unit, int sends, int nth) {
  return narrow ? unit * sends + nth : OperandIndex(unit, sends, nth);
}

// The solo and the single kernel take these. A lane of theirs has all four slots of a unit.
constexpr bool HasNarrowQuads(const Problem& problem) {
  return problem.pass == Pass::kForward &&
         (problem.cell == Cell::kLstm || problem.cell == Cell::kGru) &&
         problem.precision != DType::kF32;
}

inline constexpr int kQuadDepth = 32;  // Of ptx::MultiplyQuad.

// The solo kernel has a size for each multiple of that.
inline constexpr int kMaxSoloUnits = 128;

inline constexpr int kSingleSequences = 16;                        // In a block.
inline constexpr int kMaxSingleBatch = 65'535 * kSingleSequences;  // By a grid's height.
inline constexpr int kMaxSingleDepth = 1280;  // Of x and h together, each in whole kQuadDepths.

// The part of the weights that one warp multiplies.
struct Patch {
  int rows;
  int depth;
  bool in_tf32 = false;  // An f32 product as three on the tensor cores.
};

inline constexpr auto kWidePatches = std::to_array<Patch>({{32, 32},
                                                           {32, 64},
                                                           {32, 96},
                                                           {32, 128},
                                                           {16, 128},
                                                           {16, 192},
                                                           {16, 256},
                                                           {8, 256},
                                                           {8, 384},
                                                           {8, 512},
                                                           {32, 64, true},
                                                           {32, 96, true},
                                                           {32, 128, true},
                                                           {16, 128, true},
                                                           {16, 192, true},
                                                           {16, 256, true}});
inline constexpr auto kNarrowPatches = std::to_array<Patch>({{32, 32},
                                                             {32, 64},
                                                             {32, 96},
                                                             {32, 128},
                                                             {32, 192},
                                                             {32, 256},
                                                             {32, 384},
                                                             {32, 512},
                                                             {16, 128},
                                                             {16, 256},
                                                             {16, 384},
                                                             {16, 512},
                                                             {16, 768},
                                                             {16, 1024}});

constexpr std::span<const Patch> PatchesOf(DType operand_type) {
  if (operand_type == DType::kF32) return kWidePatches;
  return kNarrowPatches;
}

// How much of a patch's depth its warp's registers have no room for, and shared memory holds. Only
// Hopper can move registers between a block's warps.
constexpr int SharedDepth(Patch patch, DType operand_type, bool hopper) {
  const int room = (hopper ? 128 : 96) * 4 * kWarp / static_cast<int>(SizeOf(operand_type));
  return std::max(patch.depth - room / patch.rows, 0);
}

// The f32 products keep no weights in shared memory. The tensor cores of many other GPUs than
// Hopper are too slow for three products to pay.
constexpr bool CanHold(Patch patch, DType operand_type, bool hopper) {
  if (patch.in_tf32 && !hopper) return false;
  return operand_type != DType::kF32 || SharedDepth(patch, operand_type, hopper) == 0;
}

// How the blocks that share the weights give each other the operand.
enum class Exchange : uint8_t {
  kBlock,    // There is one block, with one tile.
  kCluster,  // Through distributed shared memory.
  kGrid,     // Through global memory.
};

// Who brings the operand from global memory.
enum class Fetcher : uint8_t {
  kCellWarps,   // All of them, after each job.
  kIdleWarps,   // The last kIdleThreads of those, which have no unit. For 2 to kIdleTiles tiles.
  kCopyEngine,  // Hopper's, a job ahead. For more tiles than that.
};

inline constexpr int kIdleThreads = 128;
inline constexpr int kIdleTiles = kMaxTiles / 2;  // Each takes a third barrier.

// A team of blocks holds the weights once, and takes `tiles * columns` sequences.
struct Geometry {
  Exchange exchange;
  int blocks;   // In a team.
  int units;    // In a block. Times `columns`, at most kCellThreads.
  int columns;  // Sequences in a tile.
  int tiles;    // They take turns, so that one computes while another is exchanged.
  int patch;    // An index of PatchesOf.
  int row_warps;
  int splits;  // Warps along the depth, whose sums the cell adds up.

  // The operand is [packet][column_stride]; the sums are [split][column][row_stride] in f32.
  int column_stride;
  int row_stride;
  int slice_bytes;    // A block's part of a tile's operand.
  int operand_bytes;  // A tile's, with zeros up to the patches' depth.
  int sums_bytes;     // A tile's.
  int weights_bytes;  // Those that a block keeps in shared memory.

  Fetcher fetcher;  // For Exchange::kGrid.

  constexpr int sequences() const { return tiles * columns; }
  constexpr int operand_copies() const { return exchange == Exchange::kCluster ? 2 : 1; }
};

// The cell adds up this many splits at once. Those that no warp writes stay zero.
constexpr int SplitsAtOnce(int sums_per_unit) { return sums_per_unit == 1 ? kProductWarps : 2; }

// Where things lie in a block's shared memory, in bytes.
struct SharedLayout {
  static constexpr int kStepMargin = 8;  // Empty steps on both sides, so that no read is checked.
  static constexpr int kInputBytes = 32;

  static constexpr int kBarriers = 0;
  static constexpr int kClocks = 2 * kMaxTiles * 8;
  static constexpr int kSteps = 128;
  static constexpr int kInputs = kSteps + (kMaxSteps + 2 * kStepMargin) * 8;
  static constexpr int kStates = kInputs + kAhead * kCellThreads * kInputBytes;
  int operands, sums, weights, end;

  constexpr explicit SharedLayout(const Geometry& at)
      : operands(kStates + at.tiles * kCellThreads * 16),
        sums(operands + at.tiles * at.operand_copies() * at.operand_bytes),
        weights(sums + at.tiles * at.sums_bytes),
        end(weights + at.weights_bytes) {}
};

}  // namespace rondo::cuda

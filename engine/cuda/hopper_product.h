// A graph's product in f32 for many rows, on Hopper's warpgroups. nvcc reads this header.
#pragma once

#include <cstdint>

#include "engine/cuda/product.h"

namespace rondo::engine::cuda {

// Its weights are split and laid out beforehand, as [groups, slices, outputs / 8, 2, 8, 8, 4].
//
// Each operand's terms are padded to whole halves of a slice, and the outputs to 16. The last four
// axes are: the TF32 or the rest; a core; an output; and a term. They are in the order that lets a
// thread load four neighbouring terms, and store four neighbouring outputs.
struct SplitLayout {
  static constexpr int kHalf = 16, kSlice = 2 * kHalf, kWordsPerOutput = 2 * kSlice;
  static constexpr int kRestWords = 8 * kSlice;  // From a TF32 to its rest.

  static constexpr int Halves(int64_t depth) { return static_cast<int>((depth + 15) / kHalf); }
  static constexpr int Padded(int64_t outputs) {
    return static_cast<int>((outputs + 15) / 16 * 16);
  }

  // Of a TF32, within its slice.
  static constexpr int64_t WordOf(int64_t output, int64_t term) {
    const int64_t eight = output / 16 * 2 + output % 4 / 2, row = output % 16 / 4 * 2 + output % 2;
    return eight * 8 * kWordsPerOutput + (term / kHalf * 4 + term % 4) * 32 + row * 4 +
           term % kHalf / 4;
  }
};

inline constexpr int kHopperRows = 128;
inline constexpr int kHopperColumns[] = {64, 96, 128};
// A tile may read this far past the last weight.
inline constexpr int kHopperSpareWords = 128 * SplitLayout::kWordsPerOutput;

// The arguments' weights are the split ones. Any number of blocks shares the tiles.
ProductKernel HopperProductFor(int columns);

}  // namespace rondo::engine::cuda

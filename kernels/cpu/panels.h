// The right-hand side of a product, in the order that the product reads it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/divide.h"
#include "kernels/matrix.h"

namespace rondo::cpu {

inline constexpr int64_t kCacheLine = 64;

// The floats in an odd number of cache lines that hold `count`. Rows that far apart fall into
// different sets of a cache.
constexpr int64_t OddLines(int64_t count) {
  constexpr int64_t kFloats = kCacheLine / sizeof(float);
  return (DivideUp(count, kFloats) | 1) * kFloats;
}

// A view of a matrix [depth, columns], cut into panels of `width` columns. A panel holds its rows
// one after the other, and the last is filled up with zeros. In bf16 each 32-bit word holds a
// column's values from two rows, the first in its low half. In int8 it holds four rows, and two
// more rows of words follow: what takes kZeroPoint out of a column's sum, and the column's scale.
struct Panels {
  static constexpr int32_t kZeroPoint = 128;  // Of the unsigned bytes that meet int8 weights.

  // The rows of words in a panel.
  static constexpr int64_t WordsDeep(DType type, int64_t depth) {
    return DivideUp(depth * SizeOf(type), 4) + (type == DType::kI8 ? 2 : 0);
  }

  float* words = nullptr;  // Aligned to a cache line.
  DType type = DType::kF32;
  int64_t depth = 0;
  int64_t columns = 0;
  int64_t width = 0;
  // Words from one panel to the next.
  int64_t stride = OddLines(WordsDeep(type, depth) * width);

  int64_t size() const { return depth == 0 ? 0 : DivideUp(columns, width) * stride; }  // In words.

  // Not for int8. In bf16, `first` is even, and so is `count` unless the rows are the last.
  Panels Rows(int64_t first, int64_t count) const {
    return {words + (type == DType::kBF16 ? first / 2 : first) * width,
            type,
            count,
            columns,
            width,
            stride};
  }
};

// The words of a quantized row of so many values: four to a word, and then the row's scale.
constexpr int64_t QuantizedWords(int64_t values) { return DivideUp(values, 4) + 1; }

// Fills `to` from an f32 matrix of its shape, or with `transpose` of the transposed shape.
void PackWeights(const Matrix& from, bool transpose, const Panels& to);

}  // namespace rondo::cpu

#include "kernels/cpu/panels.h"

#include <hwy/base.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace rondo::cpu {
namespace {

// `words` is the column's first, and `step` leads from each of its values to the next.
void QuantizeColumn(const float* values, int64_t step, const Panels& to, float* words) {
  float largest = 0;
  for (int64_t k = 0; k < to.depth; ++k) largest = std::max(largest, std::abs(values[k * step]));
  const double factor = largest > 0 ? 127.0 / largest : 0;
  uint32_t correction = 0;  // It may wrap around, as the sums do on their way.
  for (int64_t k = 0; k < to.depth; ++k) {
    const auto level = static_cast<int8_t>(std::lround(values[k * step] * factor));
    reinterpret_cast<int8_t*>(words + k / 4 * to.width)[k % 4] = level;
    correction -= static_cast<uint32_t>(Panels::kZeroPoint * level);
  }
  words += DivideUp(to.depth, 4) * to.width;
  words[0] = std::bit_cast<float>(correction);
  words[to.width] = largest / 127;
}

}  // namespace

void PackWeights(const Matrix& from, bool transpose, const Panels& to) {
  std::fill_n(to.words, to.size(), 0);
  const int64_t depth_step = transpose ? 1 : from.stride;
  const int64_t column_step = transpose ? from.stride : 1;
  for (int64_t first = 0; first < to.columns; first += to.width) {
    float* panel = to.words + first / to.width * to.stride;
    const int64_t count = std::min(to.width, to.columns - first);
    if (to.type == DType::kI8) {
      for (int64_t column = 0; column < count; ++column)
        QuantizeColumn(from.row() + (first + column) * column_step, depth_step, to, panel + column);
      continue;
    }
    for (int64_t k = 0; k < to.depth; ++k) {
      for (int64_t column = 0; column < count; ++column) {
        const float value = from.row()[k * depth_step + (first + column) * column_step];
        if (to.type == DType::kF32) {
          panel[k * to.width + column] = value;
        } else {
          const hwy::bfloat16_t half = hwy::BF16FromF32(value);
          auto* word = reinterpret_cast<std::byte*>(panel + k / 2 * to.width + column);
          std::memcpy(word + k % 2 * sizeof(half), &half, sizeof(half));
        }
      }
    }
  }
}

}  // namespace rondo::cpu

// The precisions of products, and how close a result must be.
#pragma once

#include <cmath>
#include <limits>
#include <ranges>
#include <string_view>

#include "base/dtype.h"

namespace rondo {

// As a config has it.
inline std::string_view NameOfPrecision(DType precision) {
  return precision == DType::kI8 ? "int8" : Name(precision);
}

// Bounds on RelativeError against double precision.
struct Bounds {
  double outputs;
  double gradients;
};

constexpr Bounds BoundsOf(DType precision) {
  if (precision == DType::kI8) return {2e-2, 0};  // It has no gradients.
  if (precision == DType::kF16) return {2e-3, 1e-2};
  return precision == DType::kBF16 ? Bounds{1e-2, 3e-2} : Bounds{1e-5, 1e-4};
}

// norm(got - want) / norm(want). Infinite for a NaN or a difference in size.
template <typename Got, typename Want>
double RelativeError(const Got& got, const Want& want) {
  double error = 0;
  double norm = 0;
  for (const auto& [a, b] : std::views::zip(got, want)) {
    const double difference = double{a} - b;
    error += difference * difference;
    norm += double{b} * b;
  }
  if (std::ranges::size(got) != std::ranges::size(want) || std::isnan(error)) {
    return std::numeric_limits<double>::infinity();
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

}  // namespace rondo

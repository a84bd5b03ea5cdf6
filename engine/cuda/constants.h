// All that a program's kernels read and never write, in one piece of memory.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "engine/arena.h"
#include "engine/plan.h"

namespace rondo::engine::cuda {

// The nearest TF32, and the nearest to what that leaves.
inline std::pair<float, float> SplitWeight(float weight) {
  const auto round = [](float value) {
    return std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x1000) & 0xffffe000);
  };
  if (!(std::abs(weight) < 0x1p127F)) return {weight, 0};
  return {round(weight), round(weight - round(weight))};
}

class Constants {
 public:
  // Returns the word at which they begin, which is aligned to a cache line.
  template <typename T>
  int64_t Add(const std::vector<T>& values) {
    constexpr size_t kLine = 32;
    const size_t first = (words_.size() + kLine - 1) / kLine * kLine;
    words_.resize(first + values.size() * sizeof(T) / sizeof(float));
    std::memcpy(words_.data() + first, values.data(), values.size() * sizeof(T));
    return static_cast<int64_t>(first);
  }

  // The same for a constant of the plan, which is added once.
  int64_t Add(const Storage& storage) {
    const auto [at, added] = placed_.try_emplace(storage.values.get());
    if (added) {
      at->second = storage.type == graph::Type::kFloat ? Add(storage.values->floats)
                                                       : Add(storage.values->integers);
    }
    return at->second;
  }

  std::span<const float> words() const { return words_; }

 private:
  std::vector<float> words_;
  std::map<const void*, int64_t> placed_;
};

}  // namespace rondo::engine::cuda

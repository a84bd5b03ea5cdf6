// All that a program's kernels read and never write, in one piece of memory.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <span>
#include <vector>

#include "engine/arena.h"
#include "engine/plan.h"

namespace rondo::engine::cuda {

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

// Asks for memory ahead of its use, so that its cache misses overlap.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace rondo {

// Of a long array it takes only the beginning, which is what the cache would keep.
template <typename T>
void PrefetchAll(std::span<T> values) {
  constexpr size_t kLineBytes = 64, kMostBytes = 64 << 10;
  const auto* bytes = reinterpret_cast<const char*>(values.data());
  for (size_t at = 0; at < std::min(values.size_bytes(), kMostBytes); at += kLineBytes)
    __builtin_prefetch(bytes + at, /*rw=*/1);
}

}  // namespace rondo

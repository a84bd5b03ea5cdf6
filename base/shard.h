// Spreads threads over several copies of a counter or a lock, so that few share a cache line.
#pragma once

#include <atomic>
#include <cstddef>

namespace rondo {

inline constexpr size_t kShards = 32;

// The calling thread's, which never changes.
inline size_t OwnShard() noexcept {
  static constinit std::atomic<size_t> threads = 0;
  static constinit thread_local size_t own = kShards;
  if (own == kShards) own = threads++ % kShards;
  return own;
}

}  // namespace rondo

// Hands out parts of one piece of host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

namespace rondo {

// The lowest part that fits goes first, so a light load stays in the cache. Any thread may call it.
// It outlives its blocks, and the memory outlives it.
class HostArena {
 public:
  static constexpr int64_t kAlignment = 256;

  struct Return {
    void operator()(std::byte* block) const { arena->Free({block - arena->base(), bytes}); }

    HostArena* arena;
    int64_t bytes;
  };
  using Block = std::unique_ptr<std::byte, Return>;

  explicit HostArena(std::span<std::byte> memory);

  static int64_t Padded(int64_t bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  std::byte* base() const { return memory_.data(); }
  int64_t size() const { return std::ssize(memory_); }

  // With any values. Null where there is no room for it within the first `end` bytes.
  Block Take(int64_t bytes, int64_t end);

 private:
  struct Gap {
    int64_t first = 0, bytes = 0;
  };

  void Free(Gap freed);

  const std::span<std::byte> memory_;
  std::mutex mutex_;       // Guards the one below.
  std::vector<Gap> gaps_;  // In order. No two touch.
};

}  // namespace rondo

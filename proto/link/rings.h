// One side's view of a block that holds two rings.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include "proto/link/protocol.h"

namespace rondo::link {

enum class Side : uint8_t { kClient, kServer };

// The other side can change all of it at any time.
struct Ring {
  std::span<char> bytes;
  std::atomic_ref<uint64_t> written, read;
};

class Rings {
 public:
  static constexpr bool IsSound(size_t block_bytes) {
    const size_t each = (block_bytes - kCounterBytes) / 2;
    return std::has_single_bit(each) && each >= kLeastRingBytes && each <= kMostRingBytes &&
           block_bytes == kCounterBytes + 2 * each;
  }

  // The block's size is sound. Any thread may call `ring`, which rings the other side's doorbell.
  Rings(std::span<char> block, Side side, std::function<void()> ring)
      : out(RingAt(block, Index(side))),
        in(RingAt(block, 1 - Index(side))),
        own_sleep_(Counter(block, 5 - Index(side))),
        other_sleep_(Counter(block, 4 + Index(side))),
        ring_(std::move(ring)) {}

  void SetAsleep(bool asleep) const { own_sleep_ = asleep ? 1 : 0; }

  // After a sequentially consistent store to a counter.
  void Notify() const {
    const uint64_t sleep = other_sleep_;
    if (sleep > 1 || (sleep == 1 && other_sleep_.exchange(0) != 0)) ring_();
  }

  const Ring out, in;

 private:
  static constexpr size_t kCounterSpacing = 128;

  static size_t Index(Side side) { return std::to_underlying(side); }

  static std::atomic_ref<uint64_t> Counter(std::span<char> block, size_t index) {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(&block[index * kCounterSpacing]));
  }

  static Ring RingAt(std::span<char> block, size_t index) {
    const size_t each = (block.size() - kCounterBytes) / 2;
    return {block.subspan(kCounterBytes + index * each, each), Counter(block, 2 * index),
            Counter(block, 2 * index + 1)};
  }

  const std::atomic_ref<uint64_t> own_sleep_, other_sleep_;
  const std::function<void()> ring_;
};

}  // namespace rondo::link

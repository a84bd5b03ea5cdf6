// Random numbers that follow from a key and a counter, alike on every device. nvcc reads this
// header.
#pragma once

#include <cstdint>

namespace rondo {

inline constexpr uint32_t kFirstFactor = 0x85ebca6b, kSecondFactor = 0xc2b2ae35;

// One to one. Each bit of the result depends on every bit of `bits`.
constexpr uint32_t Scramble(uint32_t bits) {
  bits = (bits ^ bits >> 16) * kFirstFactor;
  bits = (bits ^ bits >> 13) * kSecondFactor;
  return bits ^ bits >> 16;
}

constexpr uint32_t NextKey(uint32_t key, uint32_t counter) {
  return Scramble(Scramble(key + 1) + counter);
}

// From 0 up to 1.
constexpr float Uniform(uint32_t key, uint32_t counter) {
  return static_cast<float>(NextKey(key, counter) >> 8) * 0x1p-24F;
}

}  // namespace rondo

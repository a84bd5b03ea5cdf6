// The numbers of docs/shared-memory.md.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace rondo::link {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::string_view kSocketPrefix = "rondo-";
inline constexpr size_t kMaxPacketBytes = 1024;
// The letters that packets begin with.
inline constexpr char kAddBlock = 'B', kDropBlock = 'D', kAddRings = 'R';
inline constexpr char kAccepted = 'K', kRefused = 'E';

inline constexpr size_t kCounterBytes = 4096;
inline constexpr size_t kLeastRingBytes = 64 << 10, kMostRingBytes = 64 << 20;

enum class Kind : uint32_t {  // NOLINT(performance-enum-size)
  kOpen = 1,
  kMessage,
  kEndInput,
  kCancel,
  kFinish,
  kPing,
};

struct FrameHeader {
  uint32_t stream = 0;
  Kind kind = Kind::kPing;
  uint32_t length = 0;
};

inline constexpr size_t kMaxTokenBytes = 4096;
inline constexpr int64_t kMaxStreams = 4096;

// Whether a stream may send another request, while those have no reply.
constexpr bool IsInWindow(size_t requests, size_t bytes) {
  return requests < 256 && bytes < (8 << 20);
}

}  // namespace rondo::link

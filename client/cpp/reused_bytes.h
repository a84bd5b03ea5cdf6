// Strings that are filled again and again with about as many bytes.
#pragma once

#include <cstddef>
#include <string>

namespace rondo {

// Gives it room for `size` bytes and little more, where it would itself double or never shrink.
// Its content may go.
inline std::string& WithRoomFor(size_t size, std::string& bytes) {
  const size_t room = size + size / 32 + 16;
  if (bytes.capacity() < size || bytes.capacity() > room + room / 2) {
    std::string().swap(bytes);
    bytes.reserve(room);
  }
  return bytes;
}

}  // namespace rondo

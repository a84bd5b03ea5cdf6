// The escapes of URLs.
#pragma once

#include <charconv>
#include <string>
#include <string_view>

namespace rondo {

// Turns each %XX into its byte. Any other % stays.
inline std::string Unescaped(std::string_view part) {
  std::string text;
  while (!part.empty()) {
    unsigned char byte = 0;
    const bool escape = part[0] == '%' && part.size() >= 3 &&
                        std::from_chars(&part[1], part.data() + 3, byte, 16).ptr == part.data() + 3;
    text += escape ? static_cast<char>(byte) : part[0];
    part.remove_prefix(escape ? 3 : 1);
  }
  return text;
}

}  // namespace rondo

// A caller's span, as W3C Trace Context names it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace rondo {

struct TraceParent {
  // Of a traceparent header. Absent where that is not valid, and so is to be ignored.
  static std::optional<TraceParent> Parse(std::string_view header);

  // In hexadecimal, as tools show it.
  std::string TraceText() const;

  bool operator==(const TraceParent&) const = default;

  std::array<uint64_t, 2> trace{};  // The high half comes first.
  uint64_t span = 0;                // Zero where the trace begins in this server.
  bool sampled = false;
};

// For a span, or half of a trace. It is never zero.
uint64_t RandomId();

}  // namespace rondo

#include "server/telemetry/tracing/trace_parent.h"

#include <algorithm>
#include <charconv>
#include <random>

#include "base/format.h"

namespace rondo {

std::optional<TraceParent> TraceParent::Parse(std::string_view header) {
  // The version, the trace, the span and the flags.
  constexpr std::string_view kForm = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
  const auto fits = [](char given, char wanted) {
    if (wanted == '-') return given == '-';
    return (given >= '0' && given <= '9') || (given >= 'a' && given <= 'f');
  };
  if (!std::ranges::equal(header.substr(0, kForm.size()), kForm, fits) || header.starts_with("ff"))
    return std::nullopt;
  // A later version may add fields.
  if (header.size() > kForm.size() && (header.starts_with("00") || header[kForm.size()] != '-'))
    return std::nullopt;
  const auto number = [&](size_t first, size_t digits) {
    uint64_t value = 0;
    std::from_chars(header.data() + first, header.data() + first + digits, value, 16);
    return value;
  };
  const TraceParent parent{{number(3, 16), number(19, 16)}, number(36, 16), number(53, 2) % 2 == 1};
  if ((parent.trace[0] | parent.trace[1]) == 0 || parent.span == 0) return std::nullopt;
  return parent;
}

std::string TraceParent::TraceText() const { return Format("{:016x}{:016x}", trace[0], trace[1]); }

uint64_t RandomId() {
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  return std::max<uint64_t>(random(), 1);
}

}  // namespace rondo

#include "client/cpp/trace_scope.h"

#include <algorithm>
#include <utility>

namespace rondo {
namespace {

constexpr size_t kMostParents = 64;  // As rondo.proto says.
constexpr size_t kLeastBytes = 55, kMostBytes = 512;

constinit thread_local const TraceScope* innermost = nullptr;

// gRPC would end the process on other characters.
bool CanBeSent(std::string_view text) {
  return text.size() >= kLeastBytes && text.size() <= kMostBytes &&
         std::ranges::all_of(text, [](char c) { return c > ' ' && c <= '~'; });
}

bool IsSampled(std::string_view text) {
  return std::string_view("13579bdf").contains(text[kLeastBytes - 1]);
}

}  // namespace

TraceScope::TraceScope(std::span<const std::string_view> traceparents)
    : outer_(std::exchange(innermost, this)) {
  std::string_view unsampled;
  for (const std::string_view text : traceparents) {
    if (!CanBeSent(text) || traceparents_.size() == kMostParents) continue;
    if (!IsSampled(text)) {
      unsampled = text;
    } else if (!std::ranges::contains(traceparents_, text)) {
      traceparents_.emplace_back(text);
    }
  }
  // It keeps the server from beginning a trace of its own.
  if (traceparents_.empty() && !unsampled.empty()) traceparents_.emplace_back(unsampled);
}

TraceScope::~TraceScope() { innermost = outer_; }

std::span<const std::string> TraceScope::Current() {
  if (innermost == nullptr) return {};
  return innermost->traceparents_;
}

}  // namespace rondo

// Joins the server's spans to the caller's trace.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rondo {

// While it lives, the calls, messages and feeds that its thread makes carry a W3C traceparent. The
// innermost scope counts. Make it a local variable.
class TraceScope {
 public:
  // One that is empty, or is no header's value, means none.
  explicit TraceScope(std::string_view traceparent) : TraceScope(std::span(&traceparent, 1)) {}
  // For a message with the work of several callers. It keeps those that the server would use.
  explicit TraceScope(std::span<const std::string_view> traceparents);
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;
  ~TraceScope();

  // Of this thread.
  static std::span<const std::string> Current();

 private:
  const TraceScope* outer_;
  std::vector<std::string> traceparents_;
};

}  // namespace rondo

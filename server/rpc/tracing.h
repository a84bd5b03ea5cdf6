// Tells the tracer of requests that have their replies.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "server/runtime/job.h"
#include "server/telemetry/tracing/request_tracer.h"

namespace grpc {
class ServerContextBase;
}  // namespace grpc

namespace rondo {

// What a request came by. Both outlive it, and the second is a constant.
struct MethodName {
  std::string_view name, transport;
};

struct AnsweredRequest {
  // Of a stream's message, as rondo.proto says.
  static constexpr size_t kMostParents = 64;

  MethodName method;
  std::string_view model;
  Clock::time_point arrived;
  Seconds duration{};  // Until its reply was ready.
  const Outcome* outcome = nullptr;
  const Error* error = nullptr;

  std::optional<TraceParent> parent;  // Of its call.
  // The rest is for a stream's message. Its own parents take the place of the call's.
  std::span<const std::string_view> traceparents;
  uint64_t stream = 0;
  std::optional<int64_t> chunks;
};

// In a call's metadata.
std::optional<TraceParent> ParentOf(const grpc::ServerContextBase& context);
// One that no other stream has.
uint64_t NewStreamNumber();

inline bool Wants(const RequestTracer* tracer, Seconds duration) {
  return tracer != nullptr && tracer->Wants(duration);
}

// For a request that the tracer wants, as its reply goes to the connection.
void Trace(RequestTracer& tracer, const AnsweredRequest& request);

}  // namespace rondo

// One request and its response, on one connection or on the first that finds a server.
#pragma once

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "client/cpp/connections.h"
#include "client/cpp/trace_scope.h"

namespace rondo {

using Deadline = std::optional<std::chrono::system_clock::time_point>;

inline Deadline DeadlineAfter(std::optional<std::chrono::duration<double>> timeout) {
  if (!timeout) return std::nullopt;
  return std::chrono::system_clock::now() + std::chrono::ceil<std::chrono::microseconds>(*timeout);
}

// Whether the call found no server. gRPC cancels one that reaches a server just as it leaves.
inline bool IsAbsent(const Error& error) {
  return error.code == Code::kUnavailable || error.code == Code::kCancelled;
}

template <typename Stub, typename Request, typename Response>
using UnaryMethod = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

template <typename Stub, typename Request, typename Response>
Result<Response> CallOn(const Connection& connection, UnaryMethod<Stub, Request, Response> method,
                        const Request& request, Deadline deadline) {
  grpc::ClientContext context;
  if (deadline) context.set_deadline(*deadline);
  connection.Sign(context);
  if (const auto parents = TraceScope::Current(); !parents.empty())
    context.AddMetadata("traceparent", parents.front());
  Response response;
  grpc::Status status;
  if constexpr (std::is_same_v<Stub, v1::RondoService::Stub>) {
    status = (*connection.rondo.*method)(&context, request, &response);
  } else {
    status = (Stub(connection.channel).*method)(&context, request, &response);
  }
  if (!status.ok()) return std::unexpected(connection.ErrorOf(status));
  return response;
}

// A call that finds no server tries each other address. One that is cancelled gets one more try,
// since its address may have other hosts. Also returns the connection that answered.
template <typename Stub, typename Request, typename Response>
Result<std::pair<Response, std::shared_ptr<const Connection>>> CallAny(
    Connections& connections, std::shared_ptr<const Connection> (Connections::*choose)(),
    UnaryMethod<Stub, Request, Response> method, const Request& request, Deadline deadline) {
  for (size_t tries = 1;; ++tries) {
    std::shared_ptr<const Connection> connection = (connections.*choose)();
    Result<Response> response = CallOn(*connection, method, request, deadline);
    if (response) return std::pair(*std::move(response), std::move(connection));
    const Error& error = response.error();
    if (!IsAbsent(error)) return std::unexpected(error);
    connections.Avoid(*connection);
    if (tries >= connections.addresses().size() + size_t{error.code == Code::kCancelled}) {
      return std::unexpected(error);
    }
  }
}

}  // namespace rondo

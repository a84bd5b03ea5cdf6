// What every call shares: who makes it, and how its end is told.
#pragma once

#include <grpcpp/server_context.h>

#include <optional>
#include <string>
#include <string_view>

#include "server/rpc/server_context.h"

namespace rondo {

// Of an Authorization header's value. Empty where that has none.
std::string_view BearerToken(std::string_view authorization);

// The caller's name: its token's, or else its certificate's, or else empty.
Result<std::string> Admit(const ServerContext& server, const grpc::ServerContextBase& context,
                          Right right);

// That the server has regions, and that it knows the user on that connection. `peer` is gRPC's.
Result<LocalClient> AdmitToSharedMemory(const ServerContext& server, const std::string& caller,
                                        std::string_view peer);

grpc::Status ToStatus(const Error& error);

// Counts a failure, and logs it. In both, `version` is the one that the call was given, if any.
void NoteFailure(Metrics& metrics, std::string_view model, Method method, const Error& error,
                 std::optional<int64_t> version = {});
// Counts a success that began at `arrived`.
void NoteReply(Metrics& metrics, std::string_view model, Method method, Clock::time_point arrived,
               const Outcome& outcome, std::optional<int64_t> version);

}  // namespace rondo

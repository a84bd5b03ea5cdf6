// A Stream call over gRPC.
#pragma once

#include <memory>

#include "client/cpp/call_transport.h"
#include "client/cpp/connections.h"

namespace rondo {

// The arguments outlive it.
std::unique_ptr<CallTransport> StartGrpcCall(const Connection& connection,
                                             CallTransport::Owner& owner);

}  // namespace rondo

// Chooses what carries a Stream call.
#pragma once

#include <memory>

#include "client/cpp/call_transport.h"
#include "client/cpp/connections.h"

namespace rondo {

// To the replica that the connection reaches: over a link where that can be had, and else over
// gRPC. The arguments outlive it.
std::unique_ptr<CallTransport> StartCall(Links& links, const Connection& connection,
                                         CallTransport::Owner& owner);

}  // namespace rondo

// Asks the system which user is at the other end of a connection.
#pragma once

#include <grpc/event_engine/event_engine.h>
#include <sys/types.h>

#include <optional>

namespace rondo {

// Of a connection that gRPC's own engine has just accepted. It is known on a Unix socket, and for a
// TCP client in the server's network namespace.
std::optional<uid_t> PeerUser(grpc_event_engine::experimental::EventEngine::Endpoint& connection);

}  // namespace rondo

// Asks the system which user is at the other end of a connection.
#pragma once

#include <grpc/event_engine/event_engine.h>
#include <sys/types.h>

#include <optional>

namespace rondo {

// Of a socket that has just been accepted. It is known on a Unix socket, and for a TCP client in
// the server's network namespace.
std::optional<uid_t> PeerUser(int connection);
// The same where gRPC's own engine has accepted it.
std::optional<uid_t> PeerUser(grpc_event_engine::experimental::EventEngine::Endpoint& connection);

}  // namespace rondo

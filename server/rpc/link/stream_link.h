// The server's end of a link that carries streams.
#pragma once

#include <span>
#include <string>

#include "files/descriptor.h"
#include "server/rpc/server_context.h"

namespace rondo {

// Accepts the rings, and returns once the link has closed and its streams have ended. Where it
// fails, it has sent nothing.
Status ServeStreams(ServerContext& server, const std::string& caller, const Descriptor& socket,
                    std::span<char> rings);

}  // namespace rondo

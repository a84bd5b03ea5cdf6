// Carries one Stream call's messages between gRPC and the runtime.
#pragma once

#include "server/rpc/server_context.h"
#include "server/rpc/wire.h"

namespace rondo {

// The reactor deletes itself when its call is done. The arguments outlive it.
RawReactor* StartStreamReactor(ServerContext& server, const grpc::ServerContextBase& context);

}  // namespace rondo

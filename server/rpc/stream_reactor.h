// Carries one Stream call's messages between gRPC and the runtime.
#pragma once

#include "rondo/v1/rondo.grpc.pb.h"
#include "server/rpc/server_context.h"

namespace rondo {

// The reactor deletes itself when its call is done. The arguments outlive it.
grpc::ServerBidiReactor<v1::StreamRequest, v1::StreamResponse>* StartStreamReactor(
    ServerContext& server, const grpc::ServerContextBase& context);

}  // namespace rondo

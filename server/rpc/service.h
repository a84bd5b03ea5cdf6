// rondo.v1.RondoService: checks a request, hands it to the runtime, and translates the outcome.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/rpc/server_context.h"

namespace rondo {

std::unique_ptr<grpc::Service> MakeRondoService(ServerContext& server);

}  // namespace rondo

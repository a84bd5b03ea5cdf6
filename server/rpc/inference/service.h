// inference.GRPCInferenceService: the Open Inference Protocol.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/rpc/server_context.h"

namespace rondo {

std::unique_ptr<grpc::Service> MakeInferenceService(ServerContext& server);

}  // namespace rondo

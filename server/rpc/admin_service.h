// rondo.v1.AdminService. Its calls take long, so they run in turn on a thread of their own.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/rpc/server_context.h"

namespace rondo {

std::unique_ptr<grpc::Service> MakeAdminService(ServerContext& server);

}  // namespace rondo

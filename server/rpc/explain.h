// Answers the question of how a device runs a model.
#pragma once

#include <functional>

#include "rondo/v1/rondo.pb.h"
#include "server/rpc/server_context.h"

namespace rondo {

// It blocks while the model is compiled for those shapes, and while the device times it.
Status ExplainModel(const ServerContext& server, const v1::ExplainRequest& request,
                    v1::ExplainResponse& response, const std::function<bool()>& abandoned);

}  // namespace rondo

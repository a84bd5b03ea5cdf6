// One request of the Open Inference Protocol, from its message to its response.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "inference/inference.pb.h"
#include "server/rpc/server_context.h"

namespace rondo {

// Fills in the response, and then calls `done`, perhaps before it returns. The messages last until
// then. The device's thread asks `abandoned`. `peer` is gRPC's.
void Infer(ServerContext& server, const std::string& caller, std::string_view peer,
           const inference::ModelInferRequest& request, inference::ModelInferResponse& response,
           std::function<bool()> abandoned, std::function<void(const Result<Outcome>&)> done);

// By the time of `done`: the version that the request was given, if any.
std::optional<int64_t> VersionOf(const inference::ModelInferResponse& response);

}  // namespace rondo

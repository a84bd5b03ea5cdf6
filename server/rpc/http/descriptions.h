// The answers in JSON that need no device. Each takes a request and its body.
#pragma once

#include <string_view>

#include "server/rpc/http/routes.h"

namespace rondo::http {

using Description = Result<Response>(const Exchange& exchange, std::string_view body);

// The Open Inference Protocol's, with KServe's list of names and Triton's extensions.
Description ServerLive, ServerReady, ServerMetadata;
Description ModelNames, ModelReady, ModelMetadata, ModelConfig, ModelStatistics, RepositoryIndex;
Description RegionStatus, RegisterRegion, UnregisterRegion;

// Rondo's own.
Description ListModels, ListLatencies;

}  // namespace rondo::http

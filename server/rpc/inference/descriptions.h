// What the Open Inference Protocol is told of the server and its models.
#pragma once

#include "inference/inference.pb.h"
#include "server/rpc/server_context.h"

namespace rondo {

Status Describe(const ServerContext& server, const inference::ModelReadyRequest& request,
                inference::ModelReadyResponse& response);
Status Describe(const ServerContext& server, const inference::ServerMetadataRequest& request,
                inference::ServerMetadataResponse& response);
Status Describe(const ServerContext& server, const inference::ModelMetadataRequest& request,
                inference::ModelMetadataResponse& response);
Status Describe(const ServerContext& server, const inference::ModelConfigRequest& request,
                inference::ModelConfigResponse& response);
Status Describe(const ServerContext& server, const inference::ModelStatisticsRequest& request,
                inference::ModelStatisticsResponse& response);
Status Describe(const ServerContext& server, const inference::RepositoryIndexRequest& request,
                inference::RepositoryIndexResponse& response);

}  // namespace rondo

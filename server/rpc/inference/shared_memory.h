// Triton's system shared-memory extension, in terms of the server's regions.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "inference/inference.pb.h"
#include "server/rpc/server_context.h"

namespace rondo {

using InferParameters = google::protobuf::Map<std::string, inference::InferParameter>;

Status Answer(Regions& regions, const LocalClient& client,
              const inference::SystemSharedMemoryRegisterRequest& request,
              inference::SystemSharedMemoryRegisterResponse& response);
Status Answer(Regions& regions, const LocalClient& client,
              const inference::SystemSharedMemoryStatusRequest& request,
              inference::SystemSharedMemoryStatusResponse& response);
Status Answer(Regions& regions, const LocalClient& client,
              const inference::SystemSharedMemoryUnregisterRequest& request,
              inference::SystemSharedMemoryUnregisterResponse& response);

// Where a tensor's parameters say that it lies. Absent for one in the message.
Result<std::optional<RegionSlice>> FindSlice(const ServerContext& server, const std::string& caller,
                                             std::string_view peer, const std::string& label,
                                             const InferParameters& parameters);

// What its inputs claim to have in shared memory, or 2 GiB for each that claims more.
int64_t SharedInputBytes(const inference::ModelInferRequest& request);

}  // namespace rondo

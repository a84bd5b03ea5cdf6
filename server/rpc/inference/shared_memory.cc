#include "server/rpc/inference/shared_memory.h"

#include <algorithm>

#include "server/rpc/calls.h"

namespace rondo {
namespace {

constexpr const char* kRegion = "shared_memory_region";
constexpr const char* kOffset = "shared_memory_offset";
constexpr const char* kByteSize = "shared_memory_byte_size";

bool IsShared(const InferParameters& parameters) {
  return std::ranges::any_of(parameters,
                             [](const auto& at) { return at.first.starts_with("shared_memory"); });
}

// Zero where it is left out, and absent where it is no count.
std::optional<uint64_t> Count(const InferParameters& parameters, const char* name) {
  const auto found = parameters.find(name);
  if (found == parameters.end()) return 0;
  const inference::InferParameter& value = found->second;
  if (value.has_uint64_param()) return value.uint64_param();
  if (value.has_int64_param() && value.int64_param() >= 0) return value.int64_param();
  return std::nullopt;
}

}  // namespace

Status Answer(Regions& regions, const LocalClient& client,
              const inference::SystemSharedMemoryRegisterRequest& request,
              inference::SystemSharedMemoryRegisterResponse& /*response*/) {
  return regions.Register(client, request.name(),
                          {request.key(), request.offset(), request.byte_size()});
}

Status Answer(Regions& regions, const LocalClient& client,
              const inference::SystemSharedMemoryStatusRequest& request,
              inference::SystemSharedMemoryStatusResponse& response) {
  RONDO_ASSIGN(const auto listed, regions.List(client.owner, request.name()));
  for (const auto& [name, extent] : listed) {
    auto& status = (*response.mutable_regions())[name];
    status.set_name(name);
    status.set_key(extent.key);
    status.set_offset(extent.offset);
    status.set_byte_size(extent.bytes);
  }
  return {};
}

Status Answer(Regions& regions, const LocalClient& client,
              const inference::SystemSharedMemoryUnregisterRequest& request,
              inference::SystemSharedMemoryUnregisterResponse& /*response*/) {
  regions.Unregister(client.owner, request.name());
  return {};
}

Result<std::optional<RegionSlice>> FindSlice(const ServerContext& server, const std::string& caller,
                                             std::string_view peer, const std::string& label,
                                             const InferParameters& parameters) {
  if (!IsShared(parameters)) return std::nullopt;
  RONDO_ASSIGN(const LocalClient client, AdmitToSharedMemory(server, caller, peer));
  const auto region = parameters.find(kRegion);
  const auto offset = Count(parameters, kOffset), bytes = Count(parameters, kByteSize);
  if (region == parameters.end() || !region->second.has_string_param() ||
      !parameters.contains(kByteSize) || !offset || !bytes) {
    return Invalid("{} needs a string as its {}, and integers from 0 as its {} and any {}", label,
                   kRegion, kByteSize, kOffset);
  }
  return server.regions->Slice(client, region->second.string_param(), *offset, *bytes);
}

int64_t SharedInputBytes(const inference::ModelInferRequest& request) {
  uint64_t total = 0;
  for (const auto& input : request.inputs())
    total += std::min(Count(input.parameters(), kByteSize).value_or(0), uint64_t{1} << 31);
  return static_cast<int64_t>(total);
}

}  // namespace rondo

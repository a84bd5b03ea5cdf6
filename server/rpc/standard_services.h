// gRPC's health checks and reflection. The library's own would parse a message of any size, from
// anyone, outside the server's limit on memory.
#pragma once

#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "server/rpc/guarded_service.h"

namespace grpc::health::v1 {
class HealthCheckRequest;
class HealthCheckResponse;
}  // namespace grpc::health::v1

namespace rondo {

// Any thread may call it.
class HealthService final : public GuardedService {
 public:
  // It answers for those services, and for the empty name.
  HealthService(ServerContext& server, std::vector<std::string> services);

  // After the context's `serving` has changed.
  void TellWatchers();

 private:
  class Watch;

  Status Check(UnaryCall& call, const grpc::health::v1::HealthCheckRequest& request,
               grpc::health::v1::HealthCheckResponse& response);
  grpc::health::v1::HealthCheckResponse StatusOf(const std::string& service) const;

  const std::vector<std::string> services_;
  std::mutex mutex_;  // Guards the one below.
  std::set<Watch*> watches_;
};

class ReflectionService final : public GuardedService {
 public:
  // `version` is v1 or v1alpha. It lists those services, and the two of this file.
  ReflectionService(ServerContext& server, std::string_view version,
                    std::vector<std::string> services);
};

}  // namespace rondo

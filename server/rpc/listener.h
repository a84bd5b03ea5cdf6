// The gRPC server: Rondo's services, health checks and reflection, on each of its addresses.
#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "server/rpc/certificates.h"
#include "server/rpc/graceful_close.h"
#include "server/rpc/server_context.h"

namespace grpc {
class CallbackGenericService;
class Server;
class Service;
}  // namespace grpc

namespace rondo {

class HealthService;

// Any thread may call it.
class Listener {
 public:
  struct Options {
    // HOST:PORT or unix:PATH, or several with commas. Port 0 takes a free one.
    std::string addresses = "localhost:50051";
    // After this long, a client is asked to make its new calls on a new connection. Zero for never.
    int connection_seconds = 0;
    // The calls of a client that vanished without a word end after about twice this.
    int keepalive_seconds = 30;
    std::string probe_address;  // If any: health checks alone, without TLS.
  };

  // `certificates` is null without TLS.
  static Result<std::unique_ptr<Listener>> Start(const Options& options,
                                                 const Certificates* certificates,
                                                 ServerContext& context);
  ~Listener();

  // With the ports that were really taken.
  const std::vector<std::string>& addresses() const { return addresses_; }
  const std::vector<std::string>& probe_addresses() const { return probe_addresses_; }

  // Health checks answer NOT_SERVING from now on.
  void ReportNotServing();

  // Hands the streams over, lets the sequences that cannot move end, refuses new calls, and waits
  // for the calls in progress and for their replies to arrive. They are cancelled after `patience`.
  // It calls `on_refusing` when other listeners are to refuse new calls too.
  void Drain(std::chrono::seconds patience, const std::function<void()>& on_refusing);

 private:
  explicit Listener(ServerContext& context);

  // Reflection lists those services beside them.
  void AddStandardServices(grpc::ServerBuilder& builder, const std::vector<std::string>& listed);

  // Those of the Open Inference Protocol, which need new calls.
  void AwaitSequences(Seconds patience);

  int64_t calls() const { return context_.calls + context_.streams.size(); }

  ServerContext& context_;
  GracefulClose graceful_close_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  std::vector<HealthService*> health_;  // Among those, for each server.
  std::array<std::unique_ptr<grpc::CallbackGenericService>, 2> refusers_;  // For each server.
  std::unique_ptr<grpc::Server> server_, probes_;
  std::vector<std::string> addresses_, probe_addresses_;
};

// The parts between the commas.
std::vector<std::string> SplitAddresses(std::string_view addresses);

// Sends gRPC's own messages to spdlog. Call it once, before any other use of gRPC.
void CaptureGrpcLogs();

}  // namespace rondo

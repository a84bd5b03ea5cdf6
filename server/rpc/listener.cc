#include "server/rpc/listener.h"

#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log_sink_registry.h>
#include <grpcpp/generic/callback_generic_service.h>
#include <grpcpp/grpcpp.h>
#include <spdlog/spdlog.h>

#include <deque>
#include <future>
#include <ranges>
#include <thread>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "server/rpc/admin_service.h"
#include "server/rpc/inference/service.h"
#include "server/rpc/listen_address.h"
#include "server/rpc/open_files.h"
#include "server/rpc/service.h"
#include "server/rpc/socket_file.h"
#include "server/rpc/standard_services.h"
#include "server/rpc/training_service.h"

namespace rondo {
namespace {

// gRPC's default would close a connection that pings more often than every five minutes.
constexpr int kShortestPingIntervalMs = 5000;

constexpr int kMaxProbeBytes = 64 << 10;

constexpr std::chrono::milliseconds kLinger(250);

// A server that stops takes a sequence with a longer pause to be abandoned.
constexpr Seconds kLongestPause(2);
// Of the time to drain. The rest is for the last calls.
constexpr double kSequencesShare = 0.8;

class GrpcLogSink : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    const bool routine = entry.log_severity() == absl::LogSeverity::kInfo;
    Meter::Suspended([&] {  // Protobuf logs from a destructor.
      spdlog::log(routine ? spdlog::level::debug : spdlog::level::warn, "gRPC: {}",
                  entry.text_message());
    });
  }
};

// Refuses each method that no service has, by name.
class Refuser final : public grpc::CallbackGenericService {
  class Reactor final : public grpc::ServerGenericBidiReactor {
    void OnDone() override { delete this; }
  };

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    const std::string& method = context->method();
    auto* reactor = new Reactor();
    reactor->Finish(
        {grpc::UNIMPLEMENTED,
         Format("{} is not supported{}", Quoted(method.substr(method.rfind('/') + 1)),
                method.contains("RepositoryModel") ? "; the server follows its folder of models"
                                                   : "")});
    return reactor;
  }
};

std::vector<std::string> OwnServices() {
  return {"rondo.v1.RondoService", "rondo.v1.AdminService", "rondo.v1.TrainingService",
          "inference.GRPCInferenceService"};
}

// Starts a server on the addresses of that flag. `taken` gets them, with their real ports.
Result<std::unique_ptr<grpc::Server>> Build(
    grpc::ServerBuilder& builder, const std::string& addresses, std::string_view flag,
    const std::shared_ptr<grpc::ServerCredentials>& credentials, std::vector<std::string>& taken) {
  std::vector<Descriptor> claims;
  std::deque<std::pair<std::string, int>> bound;  // A host and its port, or a Unix socket and 0.
  for (const std::string& given : SplitAddresses(addresses)) {
    if (const std::optional<std::string> path = SocketPath(given)) {
      RONDO_ASSIGN(claims.emplace_back(), ClaimSocketPath(*path));
      builder.AddListeningPort("unix:" + *path, credentials);
      bound.emplace_back(given, 0);
      continue;
    }
    RONDO_ASSIGN(ListenAddress address, ListenAddress::Resolve(given, flag));
    claims.push_back(std::move(address.reservation));
    for (const std::string& host : address.hosts) {
      builder.AddListeningPort(Format("{}:{}", host, address.port), credentials,
                               &bound.emplace_back(host, 0).second);
    }
  }
  // Or a second server on the port would silently take half of the connections.
  std::unique_ptr<grpc::Server> server =
      builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0).BuildAndStart();
  if (!server) return CannotListen(addresses, flag);
  for (const auto& [host, port] : bound)
    taken.push_back(port == 0 ? host : Format("{}:{}", host, port));
  return server;
}

}  // namespace

std::vector<std::string> SplitAddresses(std::string_view addresses) {
  return addresses | std::views::split(',') | std::ranges::to<std::vector<std::string>>();
}

void CaptureGrpcLogs() {
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  static auto* const sink = new GrpcLogSink();
  absl::AddLogSink(sink);
}

Listener::Listener(ServerContext& context)
    : context_(context),
      graceful_close_(context.intake, /*find_users=*/context.regions != nullptr),
      refusers_{std::make_unique<Refuser>(), std::make_unique<Refuser>()} {
  for (const auto make :
       {MakeRondoService, MakeAdminService, MakeTrainingService, MakeInferenceService}) {
    services_.push_back(make(context));
  }
}

Listener::~Listener() {
  if (probes_) probes_->Shutdown(std::chrono::system_clock::now());
}

void Listener::AddStandardServices(grpc::ServerBuilder& builder,
                                   const std::vector<std::string>& listed) {
  const auto add = [&](std::unique_ptr<grpc::Service> service) {
    builder.RegisterService(services_.emplace_back(std::move(service)).get());
  };
  auto health = std::make_unique<HealthService>(context_, OwnServices());
  health_.push_back(health.get());
  add(std::move(health));
  for (const char* version : {"v1", "v1alpha"})
    add(std::make_unique<ReflectionService>(context_, version, listed));
}

Result<std::unique_ptr<Listener>> Listener::Start(const Options& options,
                                                  const Certificates* certificates,
                                                  ServerContext& context) {
  std::unique_ptr<Listener> listener(new Listener(context));
  const int keepalive_ms = options.keepalive_seconds * 1000;
  // For what the intake does not see: the calls themselves. Past it, gRPC cancels any. So messages
  // are kept out of it, but for what TLS has decrypted, which gets room to spare.
  grpc::ResourceQuota quota;
  quota.Resize(HostMemory::limit() / 2 + (certificates ? 2 * context.intake->limit() : 0));
  grpc::ServerBuilder builder;
  listener->graceful_close_.Attach(builder);
  for (const auto& service : listener->services_) builder.RegisterService(service.get());
  listener->AddStandardServices(builder, OwnServices());
  builder.RegisterCallbackGenericService(listener->refusers_[0].get())
      .SetMaxReceiveMessageSize(static_cast<int>(context.limits.message_bytes))
      .SetResourceQuota(quota)
      .AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive_ms)
      .AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, keepalive_ms)
      .AddChannelArgument("grpc.http2.ping_timeout_ms", keepalive_ms)
      .AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1)
      .AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                          kShortestPingIntervalMs);
  if (options.connection_seconds > 0) {
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, options.connection_seconds * 1000);
  }
  RONDO_ASSIGN(listener->server_,
               Build(builder, options.addresses, "--listen",
                     certificates ? certificates->Credentials() : grpc::InsecureServerCredentials(),
                     listener->addresses_));
  if (options.probe_address.empty()) return listener;
  grpc::ResourceQuota probe_quota;
  probe_quota.Resize(HostMemory::limit() / 32);
  grpc::ServerBuilder probes;
  listener->AddStandardServices(probes, {});
  probes.SetMaxReceiveMessageSize(kMaxProbeBytes)
      .SetResourceQuota(probe_quota)
      .RegisterCallbackGenericService(listener->refusers_[1].get())
      .AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, MostProbeConnections());
  RONDO_ASSIGN(listener->probes_,
               Build(probes, options.probe_address, "--probe-listen",
                     grpc::InsecureServerCredentials(), listener->probe_addresses_));
  return listener;
}

void Listener::ReportNotServing() {
  context_.serving = false;
  for (HealthService* health : health_) health->TellWatchers();
}

void Listener::AwaitSequences(Seconds patience) {
  const auto end = Clock::now() + patience;
  while (context_.sequences.IsInUse(kLongestPause) && Clock::now() < end)
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
}

void Listener::Drain(std::chrono::seconds patience, const std::function<void()>& on_refusing) {
  ReportNotServing();
  const auto deadline = std::chrono::system_clock::now() + patience;
  context_.streams.HandOver();
  AwaitSequences(Seconds(patience) * kSequencesShare);
  on_refusing();
  const auto stopped = std::async(std::launch::async, [&] { server_->Shutdown(deadline); });
  // A health watch never ends by itself, so all that remains goes once the passes have been quiet.
  for (bool quiet = false; stopped.wait_for(kLinger) == std::future_status::timeout;) {
    const int64_t running = calls();
    if (std::exchange(quiet, running == 0) && running == 0)
      grpc_server_cancel_all_calls(server_->c_server());
  }
  OpenConnections::AwaitNone(deadline);
  // The streams of links are no calls of gRPC's.
  while (calls() > 0 && std::chrono::system_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

}  // namespace rondo

#include "server/rpc/calls.h"

#include <absl/strings/match.h>
#include <grpcpp/security/auth_context.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "base/text.h"

namespace rondo {

std::string_view BearerToken(std::string_view authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  return absl::StartsWithIgnoreCase(authorization, kScheme) ? authorization.substr(kScheme.size())
                                                            : "";
}

Result<std::string> Admit(const ServerContext& server, const grpc::ServerContextBase& context,
                          Right right) {
  if (server.tokens == nullptr) {
    const std::vector<grpc::string_ref> names = context.auth_context()->GetPeerIdentity();
    return names.empty() ? "" : std::string(names[0].begin(), names[0].end());
  }
  std::string_view value;
  const auto& metadata = context.client_metadata();
  if (const auto found = metadata.find("authorization"); found != metadata.end()) {
    value = {found->second.begin(), found->second.end()};
  }
  return server.tokens->Admit(BearerToken(value), right);
}

Result<LocalClient> AdmitToSharedMemory(const ServerContext& server, const std::string& caller,
                                        std::string_view peer) {
  if (server.regions == nullptr) {
    return Fail(Code::kUnimplemented,
                "shared memory is not allowed here (--allow-shared-memory); send tensors in the "
                "message");
  }
  const std::shared_ptr<const Intake::Peer> connection = server.intake->Find(peer);
  const std::optional<uid_t> user = connection->user();
  if (!user) {
    return Fail(Code::kPermissionDenied,
                "shared memory is only for a known user of the server's host, other than nobody; "
                "connect over loopback or its Unix socket, or send tensors in the message");
  }
  return LocalClient{{caller, *user}, connection};
}

// A client drops a status that does not fit its 8 KiB of metadata, in which a byte may take three.
grpc::Status ToStatus(const Error& error) {
  constexpr size_t kMaxBytes = 2000;
  std::string message = error.message;
  if (message.size() > kMaxBytes)
    message = message.substr(0, std::min(message.rfind(' ', kMaxBytes), kMaxBytes)) + " ...";
  return {static_cast<grpc::StatusCode>(error.code), message};
}

void NoteFailure(Metrics& metrics, std::string_view model, Method method, const Error& error,
                 std::optional<int64_t> version) {
  metrics.RecordError(model, version, method, error.code);
  spdlog::log(error.code == Code::kInternal ? spdlog::level::err : spdlog::level::debug,
              "a request for {} failed: {}", Quoted(model), error.message);
}

void NoteReply(Metrics& metrics, std::string_view model, Method method, Clock::time_point arrived,
               const Outcome& outcome, std::optional<int64_t> version) {
  metrics.RecordReply(model, version, method,
                      {Seconds(Clock::now() - arrived).count(), outcome.queue_time.count(),
                       outcome.compute_time.count()});
  if (method == Method::kInfer && outcome.batch_counted && !outcome.batch_counted->test_and_set())
    metrics.RecordInferBatch(model, version);
}

}  // namespace rondo

#include "client/cpp/connections.h"

#include <absl/strings/str_split.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <random>

#include "base/format.h"
#include "base/text.h"
#include "client/cpp/link/links.h"

namespace rondo {
namespace {

// A server that has gone silent is given up after twice this.
constexpr int kKeepaliveMs = 10'000;
constexpr std::chrono::seconds kFresh(1);
constexpr std::string_view kAnyOneHost = R"("pick_first": {"shuffleAddressList": true})";

}  // namespace

bool IsTooLarge(const grpc::Status& status) {
  return status.error_code() == grpc::RESOURCE_EXHAUSTED &&
         status.error_message().contains("larger than max");
}

Error Connection::ErrorOf(const grpc::Status& status) const {
  const auto code = static_cast<Code>(status.error_code());
  const std::string message = status.error_message();
  // gRPC itself words these, and leaves out what a user needs.
  if (code == Code::kUnavailable || code == Code::kDeadlineExceeded) {
    // Which is all that a client hears of a handshake that the server refuses.
    const bool hung_up = message.contains("last error") && message.contains("Socket closed");
    return {code, Format("no answer from the server at {}: {}{}", Quoted(address), message,
                         hung_up ? "; it may need TLS, or a client's certificate" : "")};
  }
  if (!IsTooLarge(status)) return {code, message};
  return {code, "the request is past the server's --max-message-bytes: " + message};
}

void Connection::Sign(grpc::ClientContext& context) const {
  if (!token.empty()) context.AddMetadata("authorization", "Bearer " + BearerToken());
}

std::string Connection::BearerToken() const {
  // gRPC would end the process on other characters, and no server knows a token that has any.
  return std::ranges::all_of(token, [](char c) { return c > ' ' && c <= '~'; }) ? token : "?";
}

Connections::Connections(std::string_view addresses, int streams_per_connection,
                         const Access& access, bool shared_memory)
    : addresses_(absl::StrSplit(addresses, ',')),
      streams_per_connection_(streams_per_connection),
      token_(access.token),
      credentials_(access.tls ? grpc::SslCredentials({access.tls->authority, access.tls->key,
                                                      access.tls->certificate})
                              : grpc::InsecureChannelCredentials()),
      links_(std::make_shared<Links>(shared_memory)),
      turn_(std::random_device()()) {}

std::shared_ptr<const Connection> Connections::Connect(const std::string& address,
                                                       std::string_view policy) const {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // The server has the limit.
  arguments.SetServiceConfigJSON(Format(R"({{"loadBalancingConfig": [{{{}}}]}})", policy));
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // Or channels share their sockets.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs);
  arguments.SetInt("grpc.http2.ping_timeout_ms", kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // The name that a certificate needs there.
  if (address.starts_with("unix:")) arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
  const std::shared_ptr<grpc::Channel> channel =
      grpc::CreateCustomChannel(address, credentials_, arguments);
  return std::make_shared<Connection>(address, token_, channel, v1::RondoService::NewStub(channel));
}

std::shared_ptr<const Connection> Connections::ForCall() {
  const std::scoped_lock lock(mutex_);
  if (!for_calls_) for_calls_ = Connect(NextAddress(), R"("round_robin": {})");
  return for_calls_;
}

std::shared_ptr<const Connection> Connections::ForStream() {
  const std::scoped_lock lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (!for_streams_ || streams_ >= streams_per_connection_ || now - streams_connected_ > kFresh) {
    for_streams_ = Connect(NextAddress(), kAnyOneHost);
    streams_ = 0;
    streams_connected_ = now;
  }
  ++streams_;
  return for_streams_;
}

std::shared_ptr<const Connection> Connections::ForTape() {
  const std::scoped_lock lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (!for_tapes_ || now - tapes_connected_ > kFresh) {
    for_tapes_ = Connect(NextAddress(), kAnyOneHost);
    tapes_connected_ = now;
  }
  return for_tapes_;
}

std::shared_ptr<const Connection> Connections::ForTrainer() {
  const std::scoped_lock lock(mutex_);
  return ForTrainerAt(NextAddress());
}

std::shared_ptr<const Connection> Connections::ForTrainerAt(const std::string& address) const {
  return Connect(address, R"("pick_first": {})");
}

void Connections::Avoid(const Connection& failed) {
  const std::scoped_lock lock(mutex_);
  for (std::shared_ptr<const Connection>* current : {&for_calls_, &for_streams_, &for_tapes_}) {
    if (current->get() == &failed) current->reset();
  }
  if (addresses_[turn_ % addresses_.size()] == failed.address) ++turn_;
}

}  // namespace rondo

// A call with one request and one reply.
#pragma once

#include <grpcpp/server_context.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/rpc/calls.h"
#include "server/rpc/wire.h"

namespace rondo {

// To gRPC it is a stream, since only a stream can be refused before its message is read. It is
// counted until its reply is sent, and then deletes itself. Any thread may end it, once.
class UnaryCall final : public RawReactor {
 public:
  using Message = google::protobuf::MessageLite;

  struct Handler {
    const Message &request, &response;  // Of their types.
    std::optional<Right> right;         // Absent where it needs no token.
    std::optional<Method> method;       // Where the metrics count it.
    // An error from it ends the call, and otherwise it sees to the end itself.
    std::function<Status(UnaryCall&, const Message& request, Message& response)> begin;
    std::string name;  // SERVICE/METHOD, for traces.
  };

  // The handler outlives it.
  UnaryCall(ServerContext& server, grpc::CallbackServerContext& context, const Handler& handler);

  const std::string& caller() const { return caller_; }
  std::string peer() const { return context_.peer(); }
  bool cancelled() const { return context_.IsCancelled(); }
  Status Check(Right right) const {
    return Admit(server_, context_, right).transform([](auto&&) {});
  }
  // What the metrics count it under.
  void set_model(std::string_view model) { model_ = model; }
  void set_version(std::optional<int64_t> version) { version_ = version; }

  void End(const Status& status);
  // Counts its latency too.
  void End(const Result<Outcome>& outcome);

 private:
  void End(const Status& status, const Outcome* outcome);
  void Trace(const Outcome* outcome, const Error* error) const;
  void OnReadDone(bool ok) override;
  void OnDone() override;

  ServerContext& server_;
  grpc::CallbackServerContext& context_;
  const Handler& handler_;
  std::string caller_, model_;
  std::optional<int64_t> version_;
  Clock::time_point arrived_;
  std::optional<Intake::Reader> reader_;
  bool refused_ = false;
  grpc::ByteBuffer buffer_;
  std::shared_ptr<Message> request_, response_;
  std::shared_ptr<QueueBytes::Lease> lease_;
};

}  // namespace rondo

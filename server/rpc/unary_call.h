// A call with one request and one reply.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <functional>
#include <optional>
#include <string>

#include "server/rpc/calls.h"

namespace rondo {

// It is counted until its reply is sent, and then deletes itself. Any thread may end it, once.
class UnaryCall final : public grpc::ServerUnaryReactor {
 public:
  // What the metrics count a call under.
  struct Labels {
    std::string model;
    Method method;
  };

  // Calls `begin` if the caller has the right. An error from it ends the call, and otherwise it
  // sees to the end itself.
  static UnaryCall* Start(ServerContext& server, grpc::CallbackServerContext* context, Right right,
                          std::optional<Labels> labels,
                          const std::function<Status(UnaryCall&)>& begin);
  // The same for a call that `answer` ends at once.
  static UnaryCall* Answer(ServerContext& server, grpc::CallbackServerContext* context, Right right,
                           const std::function<Status(UnaryCall&)>& answer);

  const std::string& caller() const { return caller_; }
  bool cancelled() const { return context_.IsCancelled(); }
  void set_labels(Labels labels) { labels_ = std::move(labels); }

  void End(const Status& status);
  // Counts its latency too.
  void End(const Result<Outcome>& outcome);

 private:
  UnaryCall(ServerContext& server, grpc::CallbackServerContext& context,
            std::optional<Labels> labels);

  void OnDone() override;

  ServerContext& server_;
  grpc::CallbackServerContext& context_;
  std::optional<Labels> labels_;
  std::string caller_;
  const Clock::time_point arrived_ = Clock::now();
};

}  // namespace rondo

// A gRPC service whose calls are admitted before their messages are read.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <forward_list>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "server/rpc/unary_call.h"

namespace rondo {

// A derived class adds its methods in its constructor.
class GuardedService : public grpc::Service {
 protected:
  GuardedService(ServerContext& server, std::string_view name) : server_(server), name_(name) {}

  // As UnaryCall::Handler.
  template <typename Self, typename Request, typename Response>
  void Add(std::string_view name, Status (Self::*begin)(UnaryCall&, const Request&, Response&),
           std::optional<Right> right, std::optional<Method> method = std::nullopt) {
    Add(name,
        {Request::default_instance(), Response::default_instance(), right, method,
         [self = static_cast<Self*>(this), begin](
             UnaryCall& call, const UnaryCall::Message& request, UnaryCall::Message& response) {
           return (self->*begin)(call, static_cast<const Request&>(request),
                                 static_cast<Response&>(response));
         }});
  }
  void AddStream(std::string_view name,
                 std::function<RawReactor*(grpc::CallbackServerContext*)> start);

  ServerContext& server() const { return server_; }

 private:
  void Add(std::string_view name, UnaryCall::Handler handler);

  ServerContext& server_;
  std::string name_;
  std::forward_list<std::string> paths_;
  int count_ = 0;
};

}  // namespace rondo

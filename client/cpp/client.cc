#include "client/cpp/client.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "client/cpp/connections.h"
#include "client/cpp/reconnecting_call.h"
#include "proto/translate.h"

namespace rondo {
namespace {

template <typename Request>
Request MakeRequest(std::string_view model, const Inputs& inputs) {
  Request request;
  request.set_model(model);
  *request.mutable_x() = CopyToProto(inputs.x);
  if (inputs.lengths) *request.mutable_lengths() = CopyToProto(*inputs.lengths);
  if (inputs.h0) *request.mutable_h0() = CopyToProto(*inputs.h0);
  if (inputs.c0) *request.mutable_c0() = CopyToProto(*inputs.c0);
  request.set_batch_first(inputs.batch_first);
  request.set_time_first(inputs.time_first);
  return request;
}

Result<ForwardReply> ReadForward(v1::ForwardResponse response) {
  ForwardReply reply{.execution = response.execution()};
  RONDO_ASSIGN(reply.y, TakeTensor("the reply's y", *response.mutable_y()));
  if (response.has_hn()) {
    RONDO_ASSIGN(reply.hn, TakeTensor("the reply's hn", *response.mutable_hn()));
  }
  if (response.has_cn()) {
    RONDO_ASSIGN(reply.cn, TakeTensor("the reply's cn", *response.mutable_cn()));
  }
  return reply;
}

Result<BackwardReply> ReadBackward(v1::BackwardResponse response) {
  BackwardReply reply{.execution = response.execution()};
  RONDO_ASSIGN(reply.gradients, TakeTensors("the reply's", *response.mutable_gradients()));
  return reply;
}

}  // namespace

Client::Client(std::string_view addresses, const Options& options)
    : options_(options),
      connections_(std::make_shared<Connections>(addresses, options.streams_per_connection,
                                                 options.access)) {}

Client::Client(std::string_view addresses) : Client(addresses, {}) {}

// Every method may be called twice, so one that finds no server tries each other address. gRPC
// cancels a call that reaches a server just as it leaves, and that address may have other hosts.
Status Client::Call(
    const std::function<grpc::Status(const Connection&, grpc::ClientContext&)>& attempt) const {
  const auto began = std::chrono::system_clock::now();
  for (size_t tries = 1;; ++tries) {
    const std::shared_ptr<const Connection> connection = connections_->ForCall();
    grpc::ClientContext context;
    if (options_.timeout) {
      context.set_deadline(began + std::chrono::ceil<std::chrono::microseconds>(*options_.timeout));
    }
    connection->Sign(context);
    const grpc::Status status = attempt(*connection, context);
    if (status.ok()) return {};
    const bool dropped = status.error_code() == grpc::CANCELLED;
    const bool absent = dropped || status.error_code() == grpc::UNAVAILABLE;
    if (absent) connections_->Avoid(*connection);
    if (!absent || tries >= connections_->addresses() + size_t{dropped}) {
      return std::unexpected(connection->ErrorOf(status));
    }
  }
}

template <typename Stub, typename Request, typename Response>
Result<Response> Client::Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                           Response*),
                              const Request& request) const {
  Response response;
  RONDO_TRY(Call([&](const Connection& connection, grpc::ClientContext& context) {
    if constexpr (std::is_same_v<Stub, v1::RondoService::Stub>) {
      return (*connection.rondo.*method)(&context, request, &response);
    } else {
      return (Stub(connection.channel).*method)(&context, request, &response);
    }
  }));
  return response;
}

Result<NamedTensors> Client::Infer(std::string_view model, const NamedTensors& inputs) const {
  v1::InferRequest request;
  request.set_model(model);
  ToProto(inputs, *request.mutable_inputs());
  RONDO_ASSIGN(v1::InferResponse response, Call(&v1::RondoService::Stub::Infer, request));
  return TakeTensors("the reply's", *response.mutable_outputs());
}

Result<ForwardReply> Client::Forward(std::string_view model, const Inputs& inputs) const {
  return Call(&v1::RondoService::Stub::Forward, MakeRequest<v1::ForwardRequest>(model, inputs))
      .and_then(ReadForward);
}

Result<BackwardReply> Client::Backward(std::string_view model, const Inputs& inputs,
                                       const OutputGradients& gradients,
                                       const std::vector<std::string>& wanted) const {
  auto request = MakeRequest<v1::BackwardRequest>(model, inputs);
  if (gradients.dy) *request.mutable_dy() = CopyToProto(*gradients.dy);
  if (gradients.dhn) *request.mutable_dhn() = CopyToProto(*gradients.dhn);
  if (gradients.dcn) *request.mutable_dcn() = CopyToProto(*gradients.dcn);
  request.mutable_gradients()->Assign(wanted.begin(), wanted.end());
  return Call(&v1::RondoService::Stub::Backward, request).and_then(ReadBackward);
}

Stream Client::OpenStream(std::string_view model, const StreamOptions& options) const {
  return Stream(std::make_unique<ReconnectingCall>(connections_, std::string(model), options));
}

Result<std::vector<v1::ModelInfo>> Client::ListModels() const {
  RONDO_ASSIGN(const auto response,
               Call(&v1::RondoService::Stub::ListModels, v1::ListModelsRequest()));
  return std::vector(response.models().begin(), response.models().end());
}

Result<v1::ModelInfo> Client::FindModel(std::string_view name) const {
  RONDO_ASSIGN(const std::vector<v1::ModelInfo> models, ListModels());
  const auto found = std::ranges::find(models, name, &v1::ModelInfo::name);
  if (found == models.end()) {
    return Fail(Code::kNotFound, "there is no model {}; the server has {}", Quoted(name),
                Abridged(models | std::views::transform(&v1::ModelInfo::name)));
  }
  if (found->refusal().empty()) return *found;
  return Fail(Code::kFailedPrecondition, "model {} is refused: {}", Quoted(name), found->refusal());
}

Result<v1::ReloadResponse> Client::Reload() const {
  return Call(&v1::AdminService::Stub::Reload, v1::ReloadRequest());
}

Result<v1::ExplainResponse> Client::Explain(const v1::ExplainRequest& request) const {
  return Call(&v1::AdminService::Stub::Explain, request);
}

}  // namespace rondo

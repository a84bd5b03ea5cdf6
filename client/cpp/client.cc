#include "client/cpp/client.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/model_name.h"
#include "base/text.h"
#include "client/cpp/reconnecting_call.h"
#include "client/cpp/requests.h"
#include "client/cpp/sequence_batcher.h"
#include "client/cpp/tensor_call.h"
#include "client/cpp/unary_call.h"
#include "rondo/v1/training.grpc.pb.h"

namespace rondo {
namespace {

std::optional<Tape> TapeOf(std::string_view model, const std::string& handle,
                           std::shared_ptr<const Connection> connection) {
  if (handle.empty()) return std::nullopt;
  return Tape{std::string(model), handle, std::move(connection)};
}

Result<ForwardReply> ReadForward(v1::ForwardResponse& response) {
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

auto ConnectionFor(const auto& request) {
  return request.keep_tape() ? &Connections::ForTape : &Connections::ForCall;
}

v1::Optimizer MessageOf(const Optimizer& optimizer) {
  v1::Optimizer message;
  message.set_kind(optimizer.kind);
  if (optimizer.learning_rate) message.set_learning_rate(*optimizer.learning_rate);
  if (optimizer.momentum) message.set_momentum(*optimizer.momentum);
  if (optimizer.beta1) message.set_beta1(*optimizer.beta1);
  if (optimizer.beta2) message.set_beta2(*optimizer.beta2);
  if (optimizer.epsilon) message.set_epsilon(*optimizer.epsilon);
  if (optimizer.weight_decay) message.set_weight_decay(*optimizer.weight_decay);
  if (optimizer.clip_norm) message.set_clip_norm(*optimizer.clip_norm);
  return message;
}

Result<v1::ModelInfo> FindVersion(v1::ModelInfo main, std::string_view version) {
  auto served = std::exchange(*main.mutable_other_versions(), {});
  *served.Add() = main;
  const auto number = [](const v1::ModelInfo& info) { return std::to_string(info.version()); };
  if (const auto found = std::ranges::find(served, version, number); found != served.end())
    return *found;
  return Fail(Code::kNotFound, "version {} of model {} is not served here; the server has {}",
              Quoted(version), Quoted(main.name()),
              Abridged(served | std::views::transform(number)));
}

}  // namespace

Client::Client(std::string_view addresses, const Options& options)
    : options_(options),
      connections_(std::make_shared<Connections>(addresses, options.streams_per_connection,
                                                 options.access, options.shared_memory)),
      batchers_(std::make_shared<SequenceBatchers>()) {}

Client::Client(std::string_view addresses) : Client(addresses, {}) {}

auto Client::Call(auto method, const auto& request) const {
  return CallAny(*connections_, &Connections::ForCall, method, request,
                 DeadlineAfter(options_.timeout))
      .transform([](auto answer) { return std::move(answer.first); });
}

Result<NamedTensors> Client::Infer(std::string_view model, const NamedTensors& inputs) const {
  NamedViews views;
  for (const auto& [name, tensor] : inputs) views[name] = tensor.view();
  RONDO_ASSIGN(InferReply reply, Infer(model, views, {}));
  return std::move(reply.outputs);
}

Result<InferReply> Client::Infer(std::string_view model, const NamedViews& inputs,
                                 const InferOptions& options) const {
  TensorCall call(*connections_, DeadlineAfter(options_.timeout));
  auto request = RequestWith<v1::InferRequest>(inputs, call);
  request.set_model(model);
  request.set_keep_tape(options.keep_tape);
  request.set_next_states(options.next_states);
  RONDO_ASSIGN(auto answer,
               call.MakeAny(ConnectionFor(request), &v1::RondoService::Stub::Infer, request));
  auto& [response, connection] = answer;
  RONDO_ASSIGN(NamedTensors outputs, TakeTensors("the reply's", *response.mutable_outputs()));
  return InferReply{std::move(outputs), response.execution(),
                    TapeOf(model, response.tape(), connection)};
}

Result<ForwardReply> Client::Forward(std::string_view model, const Inputs& inputs,
                                     const ForwardOptions& options) const {
  TensorCall call(*connections_, DeadlineAfter(options_.timeout));
  auto request = RequestWith<v1::ForwardRequest>(inputs, call);
  request.set_model(model);
  request.set_keep_tape(options.keep_tape);
  RONDO_ASSIGN(auto answer,
               call.MakeAny(ConnectionFor(request), &v1::RondoService::Stub::Forward, request));
  auto& [response, connection] = answer;
  RONDO_ASSIGN(ForwardReply reply, ReadForward(response));
  reply.tape = TapeOf(model, response.tape(), connection);
  return reply;
}

Result<BackwardReply> Client::SendBackward(std::string_view model, const auto& inputs,
                                           const auto& gradients,
                                           const std::vector<std::string>& wanted) const {
  TensorCall call(*connections_, DeadlineAfter(options_.timeout));
  auto request = WithGradients(RequestWith<v1::BackwardRequest>(inputs, call), gradients, call);
  request.set_model(model);
  request.mutable_gradients()->Assign(wanted.begin(), wanted.end());
  RONDO_ASSIGN(auto answer,
               call.MakeAny(&Connections::ForCall, &v1::RondoService::Stub::Backward, request));
  return ReadBackward(std::move(answer.first));
}

Result<BackwardReply> Client::SpendTape(const Tape& tape, const auto& gradients,
                                        const std::vector<std::string>& wanted) const {
  if (!tape.connection)
    return Invalid("the tape is empty; take one from Forward's or Infer's reply");
  TensorCall call(*connections_, DeadlineAfter(options_.timeout));
  auto request = WithGradients(v1::BackwardRequest(), gradients, call);
  request.set_model(tape.model);
  request.set_tape(tape.handle);
  request.mutable_gradients()->Assign(wanted.begin(), wanted.end());
  auto answer = call.MakeOn(tape.connection, &v1::RondoService::Stub::Backward, request);
  if (answer) return ReadBackward(std::move(answer->first));
  if (!IsAbsent(answer.error())) return std::unexpected(answer.error());
  connections_->Avoid(*tape.connection);
  return Fail(Code::kNotFound, "the tape is gone with its replica, so send the inputs again ({})",
              answer.error().message);
}

Result<BackwardReply> Client::Backward(std::string_view model, const Inputs& inputs,
                                       const OutputGradients& gradients,
                                       const std::vector<std::string>& wanted) const {
  return SendBackward(model, inputs, gradients, wanted);
}

Result<BackwardReply> Client::Backward(std::string_view model, const NamedViews& inputs,
                                       const NamedViews& output_gradients,
                                       const std::vector<std::string>& wanted) const {
  return SendBackward(model, inputs, output_gradients, wanted);
}

Result<BackwardReply> Client::Backward(const Tape& tape, const OutputGradients& gradients,
                                       const std::vector<std::string>& wanted) const {
  return SpendTape(tape, gradients, wanted);
}

Result<BackwardReply> Client::Backward(const Tape& tape, const NamedViews& output_gradients,
                                       const std::vector<std::string>& wanted) const {
  return SpendTape(tape, output_gradients, wanted);
}

Result<Trainer> Client::CreateTrainer(std::string_view model, const Optimizer& optimizer,
                                      const TrainerOptions& options) const {
  v1::CreateTrainerRequest request;
  request.set_model(model);
  *request.mutable_optimizer() = MessageOf(optimizer);
  request.mutable_frozen()->Assign(options.frozen.begin(), options.frozen.end());
  request.set_precision(options.precision);
  request.set_seed(options.seed);
  return StartTrainer(request);
}

Result<Trainer> Client::ResumeTrainer(std::string_view model, std::string_view checkpoint) const {
  if (checkpoint.empty())
    return Invalid("the checkpoint's name is empty; give the one that was saved");
  v1::CreateTrainerRequest request;
  request.set_model(model);
  request.set_checkpoint(checkpoint);
  return StartTrainer(request);
}

Result<Trainer> Client::StartTrainer(const v1::CreateTrainerRequest& request) const {
  RONDO_ASSIGN(const auto answer, CallAny(*connections_, &Connections::ForTrainer,
                                          &v1::TrainingService::Stub::CreateTrainer, request,
                                          DeadlineAfter(options_.timeout)));
  const auto& [response, connection] = answer;
  return Trainer(connections_, connection, response.trainer(), options_.timeout);
}

Result<std::vector<Trainer>> Client::ListTrainers() const {
  std::vector<Trainer> found;
  for (const std::string& address : connections_->addresses()) {
    const std::shared_ptr<const Connection> connection = connections_->ForTrainerAt(address);
    RONDO_ASSIGN(const v1::ListTrainersResponse response,
                 CallOn(*connection, &v1::TrainingService::Stub::ListTrainers,
                        v1::ListTrainersRequest(), DeadlineAfter(options_.timeout)));
    for (const v1::TrainerInfo& info : response.trainers()) {
      found.push_back(Trainer(connections_, connection, info, options_.timeout));
    }
  }
  return found;
}

Stream Client::OpenStream(std::string_view model, const StreamOptions& options) const {
  return Stream(std::make_unique<ReconnectingCall>(connections_, std::string(model), options));
}

Result<Sequence> Client::OpenSequence(std::string_view model,
                                      const SequenceOptions& options) const {
  const auto open_stream = [&] { return OpenStream(model, options.stream); };
  return Sequence::Open(batchers_->Join(model, options.stream, open_stream), options);
}

Result<std::vector<v1::ModelInfo>> Client::ListModels() const {
  RONDO_ASSIGN(const auto response,
               Call(&v1::RondoService::Stub::ListModels, v1::ListModelsRequest()));
  return std::vector(response.models().begin(), response.models().end());
}

Result<v1::ModelInfo> Client::FindModel(std::string_view name) const {
  const auto [model, version] = ModelName::Parse(name);
  RONDO_ASSIGN(const std::vector<v1::ModelInfo> models, ListModels());
  const auto found = std::ranges::find(models, model, &v1::ModelInfo::name);
  if (found == models.end()) {
    return Fail(Code::kNotFound, "there is no model {}; the server has {}", Quoted(model),
                Abridged(models | std::views::transform(&v1::ModelInfo::name)));
  }
  if (found->refusal().empty()) return version.empty() ? *found : FindVersion(*found, version);
  return Fail(Code::kFailedPrecondition, "model {} is refused: {}", Quoted(model),
              found->refusal());
}

Result<v1::ReloadResponse> Client::Reload() const {
  return Call(&v1::AdminService::Stub::Reload, v1::ReloadRequest());
}

Result<v1::ExplainResponse> Client::Explain(const v1::ExplainRequest& request) const {
  return Call(&v1::AdminService::Stub::Explain, request);
}

}  // namespace rondo

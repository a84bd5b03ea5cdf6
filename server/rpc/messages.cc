#include "server/rpc/messages.h"

#include <absl/crc/crc32c.h>

#include <algorithm>
#include <array>
#include <optional>
#include <ranges>
#include <set>
#include <utility>

#include "base/text.h"

namespace rondo {
namespace {

Result<Request> ReadInputs(Pass pass, const auto& message, const FindShared& find = {}) {
  Request request{.pass = pass, .batch_first = message.batch_first()};
  RONDO_ASSIGN(request.lengths, ViewIf(message.has_lengths(), "lengths", message.lengths(), find));
  if constexpr (requires { message.inputs(); }) {
    if (!message.inputs().empty()) {
      if (message.has_x() || message.has_h0() || message.has_c0())
        return Invalid("inputs by name stand for x, h0 and c0; send either them or those");
      RONDO_ASSIGN(request.inputs, ViewsOf("input", message.inputs(), find));
      return request;
    }
  }
  if (!message.has_x()) return Invalid("x is missing; every request needs it");
  RONDO_ASSIGN(request.x, ViewOf("x", message.x(), find));
  RONDO_ASSIGN(request.h0, ViewIf(message.has_h0(), "h0", message.h0(), find));
  RONDO_ASSIGN(request.c0, ViewIf(message.has_c0(), "c0", message.c0(), find));
  return request;
}

Status ReadOutputGradients(const auto& message, Request& request, const FindShared& find = {}) {
  RONDO_ASSIGN(request.dy, ViewIf(message.has_dy(), "dy", message.dy(), find));
  RONDO_ASSIGN(request.dhn, ViewIf(message.has_dhn(), "dhn", message.dhn(), find));
  RONDO_ASSIGN(request.dcn, ViewIf(message.has_dcn(), "dcn", message.dcn(), find));
  RONDO_ASSIGN(request.output_gradients,
               ViewsOf("the gradient at", message.output_gradients(), find));
  if (!request.output_gradients.empty() && (request.dy || request.dhn || request.dcn))
    return Invalid("gradients by name stand for dy, dhn and dcn; send either them or those");
  return {};
}

// Of all that decides what a step does. Checkpoints hold it, so its form never changes.
uint32_t ChecksumOf(const v1::StepRequest& message) {
  absl::crc32c_t sum = absl::ComputeCrc32c(
      Format("{} {} {} {} {}", message.batch_first(), message.carry_state(), int{message.loss()},
             message.has_learning_rate(), message.learning_rate()));
  const auto add = [&](const v1::Tensor& tensor) {
    sum = absl::ExtendCrc32c(sum, Format(";{}", int{tensor.type()}));
    for (const int64_t size : tensor.shape()) sum = absl::ExtendCrc32c(sum, Format(" {}", size));
    sum = absl::ExtendCrc32c(sum, tensor.data());
  };
  for (const v1::Tensor* tensor :
       {&message.x(), &message.lengths(), &message.h0(), &message.c0(), &message.targets(),
        &message.dy(), &message.dhn(), &message.dcn()}) {
    add(*tensor);
  }
  for (const auto* named : {&message.inputs(), &message.output_gradients()}) {
    for (const std::string& name : *named | std::views::keys | std::ranges::to<std::set>()) {
      sum = absl::ExtendCrc32c(sum, name);
      add(named->at(name));
    }
  }
  sum = absl::ExtendCrc32c(sum, message.output());
  for (const double quantile : message.quantiles())
    sum = absl::ExtendCrc32c(sum, Format(" {}", quantile));
  if (message.has_huber_delta())
    sum = absl::ExtendCrc32c(sum, Format(";{}", message.huber_delta()));
  return static_cast<uint32_t>(sum);
}

Result<std::optional<LossSettings>> ReadLoss(const v1::StepRequest& message) {
  // By their numbers in the message, from 1 on.
  constexpr std::array kLosses = {
      Loss::kSquaredError,          Loss::kCrossEntropyOfLogits, Loss::kAbsoluteError, Loss::kHuber,
      Loss::kBinaryOfProbabilities, Loss::kBinaryOfLogits,       Loss::kQuantile,      Loss::kMean};
  static_assert(kLosses.size() == v1::Loss_MAX);
  if (!v1::Loss_IsValid(message.loss())) return Invalid("there is no loss {}", int{message.loss()});
  if (message.loss() == v1::LOSS_UNSPECIFIED) {
    if (message.output().empty() && message.quantiles().empty() && !message.has_huber_delta())
      return std::nullopt;
    return Invalid("an output's name, quantiles and a delta are for a loss, and the step has none");
  }
  LossSettings loss{kLosses[message.loss() - 1],
                    message.output(),
                    {message.quantiles().begin(), message.quantiles().end()}};
  if (message.has_huber_delta()) loss.huber_delta = message.huber_delta();
  return loss;
}

}  // namespace

void WriteExecution(const Model& model, const Outcome& outcome, v1::Execution& message) {
  message.set_model_version(model.version);
  message.set_device(outcome.device);
  message.set_kernel(outcome.kernel);
  message.set_batch_size(outcome.batch_size);
  message.set_queue_seconds(outcome.queue_time.count());
  message.set_compute_seconds(outcome.compute_time.count());
}

Result<Request> ReadRequest(const v1::ForwardRequest& message, const FindShared& find) {
  return ReadInputs(Pass::kForward, message, find);
}

Result<Request> ReadRequest(const v1::BackwardRequest& message, const FindShared& find) {
  Request request;
  if (message.tape().empty()) {
    RONDO_ASSIGN(request, ReadInputs(Pass::kBackward, message, find));
  } else if (message.has_x() || message.has_lengths() || message.has_h0() || message.has_c0() ||
             message.batch_first() || message.time_first() || !message.inputs().empty()) {
    return Invalid("a tape stands for x, lengths, h0, c0 and the layout; send either it or those");
  }
  RONDO_TRY(ReadOutputGradients(message, request, find));
  request.gradients.assign(message.gradients().begin(), message.gradients().end());
  return request;
}

Result<StepRequest> ReadRequest(const v1::StepRequest& message) {
  StepRequest step{.step = message.step(), .carry_state = message.carry_state()};
  RONDO_ASSIGN(step.request, ReadInputs(Pass::kForward, message));
  RONDO_TRY(ReadOutputGradients(message, step.request));
  RONDO_ASSIGN(step.request.targets, ViewIf(message.has_targets(), "targets", message.targets()));
  RONDO_ASSIGN(step.loss, ReadLoss(message));
  if (message.has_learning_rate()) step.learning_rate = message.learning_rate();
  step.checksum = ChecksumOf(message);
  return step;
}

Result<StepRequest> ReadRequest(const v1::EvaluateRequest& message) {
  StepRequest step{.carry_state = message.carry_state()};
  RONDO_ASSIGN(step.request, ReadInputs(Pass::kForward, message));
  return step;
}

Status CheckLayout(const Model& model, bool batch_first, bool time_first) {
  if (batch_first && time_first) return Invalid("batch_first and time_first are both set; set one");
  if (batch_first || time_first || !model.batch_first) return {};
  return Invalid(
      "model {} is batch-first, so a call needs to state its layout: batch_first where x begins "
      "with [batch, steps], or time_first for [steps, batch] (in Python batch_first=True or False; "
      "for the command --batch-first or --time-first)",
      Quoted(model.name));
}

void WriteResponse(const Model& model, Outcome& outcome, v1::ForwardResponse& message) {
  NamedTensors& tensors = outcome.tensors;
  *message.mutable_y() = ToProto(std::move(tensors["y"]));
  if (tensors.contains("hn")) *message.mutable_hn() = ToProto(std::move(tensors["hn"]));
  if (tensors.contains("cn")) *message.mutable_cn() = ToProto(std::move(tensors["cn"]));
  WriteExecution(model, outcome, *message.mutable_execution());
  message.mutable_execution()->set_model_hash(model.identity.hash);
}

void WriteResponse(const Model& model, Outcome& outcome, v1::BackwardResponse& message) {
  ToProto(std::move(outcome.tensors), *message.mutable_gradients());
  WriteExecution(model, outcome, *message.mutable_execution());
  message.mutable_execution()->set_model_hash(model.identity.hash);
}

void WriteResponse(const Model& model, const Call& call, Outcome& outcome,
                   v1::InferResponse& message) {
  if (call.graph_pass) {
    ToProto(std::move(outcome.tensors), *message.mutable_outputs());
  } else {
    for (auto& [name, tensor] : call.ReadOutputs(model, std::move(outcome.tensors)))
      (*message.mutable_outputs())[name] = ToProto(std::move(tensor));
  }
  WriteExecution(model, outcome, *message.mutable_execution());
  message.mutable_execution()->set_model_hash(model.identity.hash);
}

}  // namespace rondo

#include "client/cpp/trainer.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "client/cpp/requests.h"
#include "client/cpp/server_errors.h"
#include "client/cpp/unary_call.h"
#include "rondo/v1/training.grpc.pb.h"

namespace rondo {
namespace {

using Stub = v1::TrainingService::Stub;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kFirstPause(4), kLongestPause(500);

// After these, nobody knows whether the server acted.
bool IsUnanswered(const Error& error) {
  return IsAbsent(error) || error.code == Code::kDeadlineExceeded;
}

// These refuse a retry before the trainer sees it, so they say nothing of an earlier try.
bool IsTurnedAway(const Error& error) {
  return IsBusy(error) || error.code == Code::kUnauthenticated ||
         error.code == Code::kPermissionDenied;
}

v1::StepRequest WithLoss(v1::StepRequest request, const StepLoss& loss) {
  request.set_loss(loss.kind);
  if (loss.targets) *request.mutable_targets() = CopyToProto(*loss.targets);
  request.set_output(loss.output);
  request.mutable_quantiles()->Assign(loss.quantiles.begin(), loss.quantiles.end());
  if (loss.huber_delta) request.set_huber_delta(*loss.huber_delta);
  return request;
}

Status CheckHasKind(const StepLoss& loss) {
  if (loss.kind != v1::LOSS_UNSPECIFIED) return {};
  return Invalid("the loss has no kind; give it one, such as v1::LOSS_MEAN_SQUARED_ERROR");
}

}  // namespace

Trainer::Trainer(std::shared_ptr<Connections> connections,
                 std::shared_ptr<const Connection> connection, v1::TrainerInfo info,
                 std::optional<std::chrono::duration<double>> timeout)
    : connections_(std::move(connections)),
      connection_(std::move(connection)),
      info_(std::move(info)),
      timeout_(timeout) {}

auto Trainer::Call(auto method, const auto& request) {
  auto response = CallOn(*connection_, method, request, DeadlineAfter(timeout_));
  if (!response && response.error().code == Code::kUnavailable) {
    // The old channel would back off for seconds.
    connection_ = connections_->ForTrainerAt(connection_->address);
  }
  return response;
}

// For a request that does no harm when it arrives twice. Sets `lost` where a try has no answer.
auto Trainer::CallUntilAnswered(auto method, const auto& request, bool* lost) {
  std::optional<Clock::time_point> first_failure;
  for (auto pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    auto response = Call(method, request);
    if (response || !IsUnanswered(response.error())) return response;
    if (lost != nullptr) *lost = true;
    if (!first_failure) first_failure = Clock::now();
    if (Clock::now() - *first_failure >= retry_timeout_) return response;
    std::this_thread::sleep_for(pause);
  }
}

Result<StepReply> Trainer::Step(const Inputs& inputs, const StepLoss& loss,
                                const StepOptions& options) {
  RONDO_TRY(CheckHasKind(loss));
  return TakeStep(WithLoss(RequestWith<v1::StepRequest>(inputs), loss), options);
}

Result<StepReply> Trainer::Step(const Inputs& inputs, const OutputGradients& gradients,
                                const StepOptions& options) {
  return TakeStep(WithGradients(RequestWith<v1::StepRequest>(inputs), gradients), options);
}

Result<StepReply> Trainer::Step(const NamedViews& inputs, const StepLoss& loss,
                                const StepOptions& options) {
  RONDO_TRY(CheckHasKind(loss));
  return TakeStep(WithLoss(RequestWith<v1::StepRequest>(inputs), loss), options);
}

Result<StepReply> Trainer::Step(const NamedViews& inputs, const NamedViews& output_gradients,
                                const StepOptions& options) {
  return TakeStep(WithGradients(RequestWith<v1::StepRequest>(inputs), output_gradients), options);
}

Result<StepReply> Trainer::TakeStep(v1::StepRequest request, const StepOptions& options) {
  request.set_trainer(info_.id());
  request.set_step(info_.steps() + 1);
  request.set_carry_state(options.carry_state);
  if (options.learning_rate) request.set_learning_rate(*options.learning_rate);
  if (unanswered_) {
    const bool repeated = google::protobuf::util::MessageDifferencer::Equals(*unanswered_, request);
    Result<StepReply> earlier = SendUnanswered();
    if (repeated || !earlier) return earlier;
    request.set_step(info_.steps() + 1);
  }
  unanswered_ = std::move(request);
  maybe_applied_ = false;
  return SendUnanswered();
}

Result<StepReply> Trainer::SendUnanswered() {
  if (!unanswered_) return Fail(Code::kInternal, "no step waits for its answer");
  const Result<v1::StepResponse> response =
      CallUntilAnswered(&Stub::Step, *unanswered_, &maybe_applied_);
  if (!response) {
    const Error& error = response.error();
    if (!IsUnanswered(error) && !(maybe_applied_ && IsTurnedAway(error))) unanswered_.reset();
    return std::unexpected(error);
  }
  unanswered_.reset();
  info_.set_steps(response->step());
  return StepReply{response->step(),
                   response->has_loss() ? std::optional(response->loss()) : std::nullopt,
                   response->gradient_norm(), response->skipped(), response->execution()};
}

Result<NamedTensors> Trainer::Forward(const Inputs& inputs, const EvaluateOptions& options) {
  return Evaluate(RequestWith<v1::EvaluateRequest>(inputs), options);
}

Result<NamedTensors> Trainer::Forward(const NamedViews& inputs, const EvaluateOptions& options) {
  return Evaluate(RequestWith<v1::EvaluateRequest>(inputs), options);
}

Result<NamedTensors> Trainer::Evaluate(v1::EvaluateRequest request,
                                       const EvaluateOptions& options) {
  if (options.training && unanswered_) RONDO_TRY(SendUnanswered());
  request.set_trainer(info_.id());
  request.set_carry_state(options.carry_state);
  request.set_training(options.training);
  RONDO_ASSIGN(v1::EvaluateResponse response, CallUntilAnswered(&Stub::Evaluate, request));
  return TakeTensors("the reply's", *response.mutable_outputs());
}

Result<NamedTensors> Trainer::Weights() {
  v1::GetWeightsRequest request;
  request.set_trainer(info_.id());
  RONDO_ASSIGN(v1::GetWeightsResponse response, CallUntilAnswered(&Stub::GetWeights, request));
  return TakeTensors("the reply's", *response.mutable_weights());
}

Result<int64_t> Trainer::SaveCheckpoint(std::string_view name) {
  v1::SaveCheckpointRequest request;
  request.set_trainer(info_.id());
  request.set_name(name);
  return CallUntilAnswered(&Stub::SaveCheckpoint, request)
      .transform(&v1::SaveCheckpointResponse::steps);
}

Result<int64_t> Trainer::Publish(bool force) {
  v1::PublishRequest request;
  request.set_trainer(info_.id());
  request.set_force(force);
  return Call(&Stub::Publish, request).transform(&v1::PublishResponse::model_version);
}

Status Trainer::Delete() {
  v1::DeleteTrainerRequest request;
  request.set_trainer(info_.id());
  RONDO_TRY(Call(&Stub::DeleteTrainer, request));
  return {};
}

}  // namespace rondo

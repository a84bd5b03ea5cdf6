#include "server/rpc/training_service.h"

#include <spdlog/spdlog.h>

#include <new>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "proto/translate.h"
#include "rondo/v1/training.pb.h"
#include "server/model/differentiable.h"
#include "server/rpc/guarded_service.h"
#include "server/rpc/input_types.h"
#include "server/rpc/messages.h"

namespace rondo {
namespace {

OptimizerSettings ReadOptimizer(const v1::Optimizer& message) {
  OptimizerSettings settings = OptimizerSettings::Of(message.kind());
  if (message.has_learning_rate()) settings.learning_rate = message.learning_rate();
  if (message.has_beta1()) settings.beta1 = message.beta1();
  if (message.has_beta2()) settings.beta2 = message.beta2();
  if (message.has_epsilon()) settings.epsilon = message.epsilon();
  if (message.has_weight_decay()) settings.weight_decay = message.weight_decay();
  settings.momentum = message.momentum();
  settings.clip_norm = message.clip_norm();
  return settings;
}

void WriteInfo(const Trainers::Summary& summary, v1::TrainerInfo& info) {
  info.set_id(summary.id);
  info.set_model(summary.model);
  info.set_device(summary.device);
  info.set_precision(Name(summary.precision));
  info.set_steps(summary.steps);
  info.set_seed(summary.seed);
  info.mutable_frozen()->Assign(summary.frozen.begin(), summary.frozen.end());
  const OptimizerSettings& settings = summary.optimizer;
  v1::Optimizer& optimizer = *info.mutable_optimizer();
  optimizer.set_kind(settings.kind);
  optimizer.set_learning_rate(settings.learning_rate);
  optimizer.set_momentum(settings.momentum);
  optimizer.set_beta1(settings.beta1);
  optimizer.set_beta2(settings.beta2);
  optimizer.set_epsilon(settings.epsilon);
  optimizer.set_weight_decay(settings.weight_decay);
  optimizer.set_clip_norm(settings.clip_norm);
}

// For that many copies of a model's weights on the host.
Result<Reservation> RoomFor(const Model& model, int64_t copies) {
  RONDO_TRY(CheckHasGradients(model));
  int64_t values = 0;
  if (model.is_stack()) {
    values = model.stack().work() +
             (model.stack().embedding ? model.stack().embedding->extent.size() : 0);
  } else {
    for (const auto& [name, weight] : model.differentiable->weights)
      values += Elements(weight.shape);
  }
  return Reservation::Take(copies * values * SizeOf(DType::kF32));
}

// Its inputs get their ports' types, which `room` keeps.
Result<StepRequest> ReadStep(const Model& model, const auto& message, const CallLimits& limits,
                             NamedTensors& room) {
  RONDO_ASSIGN(StepRequest step, ReadRequest(message));
  Request& request = step.request;
  if (!request.inputs && model.signature.states.empty()) {
    if (message.time_first() || (message.batch_first() && !model.batch_first)) {
      return Invalid("model {} trains on whole inputs in its file's own layout; state no other",
                     Quoted(model.name));
    }
    if (model.signature.inputs.size() > 1 || request.h0 || request.c0) {
      return Invalid("model {} takes {} by name, and no x, h0 or c0", Quoted(model.name),
                     Abridged(model.signature.inputs | std::views::transform(&Port::name) |
                              std::views::transform(Quoted)));
    }
    request.inputs = {{model.signature.inputs[0].name, request.x}};
    request.batch_first = false;
  }
  if (!request.inputs) RONDO_TRY(CheckLayout(model, message.batch_first(), message.time_first()));
  if (request.inputs && !model.is_stack())
    RONDO_TRY(ConvertToPortTypes(model, limits, *request.inputs, room));
  return step;
}

// Runs the work of a call that has waited for its turn, and returns what ends the call.
Trainers::Reply Perform(UnaryCall& call, const auto& work) {
  const auto ending = [&](auto result) {
    return [&call, result = std::move(result)] { call.End(result); };
  };
  if (call.cancelled()) return ending(Status(Fail(Code::kCancelled, "the call was cancelled")));
  try {
    return ending(work());
  } catch (const std::bad_alloc&) {
    return ending(Status(OutOfHostMemory()));
  }
}

class TrainingService final : public GuardedService {
 public:
  explicit TrainingService(ServerContext& server)
      : GuardedService(server, "rondo.v1.TrainingService") {
    using Self = TrainingService;
    Add("CreateTrainer", &Self::CreateTrainer, Right::kTrain);
    Add("Step", &Self::Step, Right::kTrain, Method::kStep);
    Add("Evaluate", &Self::Evaluate, Right::kTrain, Method::kForward);
    Add("GetWeights", &Self::GetWeights, Right::kTrain);
    Add("SaveCheckpoint", &Self::SaveCheckpoint, Right::kTrain);
    Add("Publish", &Self::Publish, Right::kTrain);
    Add("ListTrainers", &Self::ListTrainers, Right::kTrain);
    Add("DeleteTrainer", &Self::DeleteTrainer, Right::kTrain);
  }

 private:
  Status CreateTrainer(UnaryCall& call, const v1::CreateTrainerRequest& request,
                       v1::CreateTrainerResponse& response) {
    return InTurn(call, [&] -> Status {
      RONDO_ASSIGN(const Trainers::Summary summary, server().trainers.Add(call.caller(), [&] {
        return Make(call.caller(), request);
      }));
      spdlog::info("a trainer of model {} begins at step {}", summary.model, summary.steps);
      WriteInfo(summary, *response.mutable_trainer());
      return {};
    });
  }

  Status Step(UnaryCall& call, const v1::StepRequest& request, v1::StepResponse& response) {
    return OnTrainer(call, request, [&](Trainer& trainer) -> Result<Outcome> {
      call.set_model(trainer.model().name);
      NamedTensors converted;
      RONDO_ASSIGN(const StepRequest step,
                   ReadStep(trainer.model(), request, server().limits, converted));
      RONDO_ASSIGN(Outcome outcome, trainer.Step(step, server().limits));
      const StepReport& report = trainer.state().last;
      response.set_step(trainer.state().steps);
      if (report.loss) response.set_loss(*report.loss);
      response.set_gradient_norm(report.gradient_norm);
      response.set_skipped(report.skipped);
      WriteExecution(trainer.model(), outcome, *response.mutable_execution());
      return outcome;
    });
  }

  Status Evaluate(UnaryCall& call, const v1::EvaluateRequest& request,
                  v1::EvaluateResponse& response) {
    return OnTrainer(call, request, [&](const Trainer& trainer) -> Result<Outcome> {
      call.set_model(trainer.model().name);
      NamedTensors converted;
      RONDO_ASSIGN(const StepRequest step,
                   ReadStep(trainer.model(), request, server().limits, converted));
      RONDO_ASSIGN(Outcome outcome, trainer.Evaluate(step, request.training(), server().limits));
      ToProto(std::move(outcome.tensors), *response.mutable_outputs());
      WriteExecution(trainer.model(), outcome, *response.mutable_execution());
      return outcome;
    });
  }

  Status GetWeights(UnaryCall& call, const v1::GetWeightsRequest& request,
                    v1::GetWeightsResponse& response) {
    return OnTrainer(call, request, [&](const Trainer& trainer) -> Status {
      RONDO_ASSIGN(const Reservation room, RoomFor(trainer.model(), 2));
      RONDO_ASSIGN(NamedTensors weights, trainer.Weights());
      for (const auto& [other, kept] : trainer.model().training.ties) {
        if (weights.contains(kept)) weights.try_emplace(other, weights[kept]);
      }
      ToProto(std::move(weights), *response.mutable_weights());
      response.set_steps(trainer.state().steps);
      return CheckReplyBytes(static_cast<int64_t>(response.ByteSizeLong()), server().limits);
    });
  }

  Status SaveCheckpoint(UnaryCall& call, const v1::SaveCheckpointRequest& request,
                        v1::SaveCheckpointResponse& response) {
    return OnTrainer(call, request, [&](const Trainer& trainer) -> Status {
      RONDO_ASSIGN(const Reservation room, RoomFor(trainer.model(), 6));
      RONDO_ASSIGN(const TrainerState state, trainer.WholeState());
      response.set_steps(state.steps);
      return server().storage.write_checkpoint(call.caller(), request.name(), state);
    });
  }

  Status Publish(UnaryCall& call, const v1::PublishRequest& request,
                 v1::PublishResponse& response) {
    return OnTrainer(call, request, [&](const Trainer& trainer) -> Status {
      RONDO_TRY(call.Check(Right::kAdmin));
      RONDO_ASSIGN(const Reservation room, RoomFor(trainer.model(), 2));
      RONDO_ASSIGN(const int64_t version, server().storage.publish(trainer, request.force()));
      response.set_model_version(version);
      response.set_steps(trainer.state().steps);
      return {};
    });
  }

  Status ListTrainers(UnaryCall& call, const v1::ListTrainersRequest& /*request*/,
                      v1::ListTrainersResponse& response) {
    RONDO_TRY(CheckAllowed());
    for (const Trainers::Summary& summary : server().trainers.List(call.caller())) {
      WriteInfo(summary, *response.add_trainers());
    }
    call.End(Status());
    return {};
  }

  Status DeleteTrainer(UnaryCall& call, const v1::DeleteTrainerRequest& request,
                       v1::DeleteTrainerResponse& /*response*/) {
    return InTurn(call, [&] { return server().trainers.Remove(call.caller(), request.trainer()); });
  }

  Status CheckAllowed() const {
    if (server().allow_training) return {};
    return Fail(Code::kFailedPrecondition,
                "training is off; start the server with --allow-training");
  }

  // On the service's own thread.
  Status InTurn(UnaryCall& call, std::function<Status()> work) {
    RONDO_TRY(CheckAllowed());
    worker_.Post([&call, work = std::move(work)] { Perform(call, work)(); });
    return {};
  }

  Status OnTrainer(UnaryCall& call, const auto& request, auto work) {
    RONDO_TRY(CheckAllowed());
    return server().trainers.Post(
        call.caller(), request.trainer(),
        [&call, work](Trainer& trainer) { return Perform(call, [&] { return work(trainer); }); });
  }

  Result<Trainer> Make(const std::string& caller, const v1::CreateTrainerRequest& request) const {
    const auto [name, number] = ModelName::Parse(request.model());
    RONDO_ASSIGN(std::shared_ptr<const Version> version, server().runtime.Find(name, number));
    if (version->model->is_pipeline()) {
      return Fail(Code::kFailedPrecondition,
                  "model {} is a pipeline, and has no weights of its own; train its members",
                  Quoted(request.model()));
    }
    if (&version->model->as_trained() != version->model.get()) version = version->stateless;
    RONDO_ASSIGN(const Reservation room, RoomFor(*version->model, 6));
    RONDO_ASSIGN(TrainerState state, request.checkpoint().empty() ? Begin(*version->model, request)
                                                                  : Resume(caller, request));
    return Trainer::Create(*version, std::move(state));
  }

  static Result<TrainerState> Begin(const Model& model, const v1::CreateTrainerRequest& request) {
    const std::optional<DType> precision = ParsePrecision(request.precision());
    if (!precision && !request.precision().empty()) {
      return Invalid("the precision is {}; there are f32, f16 and bf16",
                     Quoted(request.precision()));
    }
    const std::vector<std::string> frozen(request.frozen().begin(), request.frozen().end());
    RONDO_ASSIGN(TrainerState state,
                 Trainer::Begin(model, ReadOptimizer(request.optimizer()), frozen, precision));
    state.seed = request.seed();
    return state;
  }

  Result<TrainerState> Resume(const std::string& caller,
                              const v1::CreateTrainerRequest& request) const {
    if (request.has_optimizer() || !request.frozen().empty() || !request.precision().empty() ||
        request.seed() != 0) {
      return Invalid(
          "a checkpoint has its own optimiser, frozen tensors, precision and seed; give none");
    }
    return server().storage.read_checkpoint(caller, request.checkpoint());
  }

  ReplyPool worker_{1};
};

}  // namespace

std::unique_ptr<grpc::Service> MakeTrainingService(ServerContext& server) {
  return std::make_unique<TrainingService>(server);
}

}  // namespace rondo

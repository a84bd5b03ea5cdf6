#include "server/rpc/training_service.h"

#include <spdlog/spdlog.h>

#include <new>
#include <utility>

#include "base/text.h"
#include "proto/translate.h"
#include "rondo/v1/training.grpc.pb.h"
#include "server/rpc/messages.h"
#include "server/rpc/unary_call.h"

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

class TrainingService final : public v1::TrainingService::CallbackService {
 public:
  using Context = grpc::CallbackServerContext;
  using Reactor = grpc::ServerUnaryReactor;

  explicit TrainingService(ServerContext& server) : server_(server) {}

  Reactor* CreateTrainer(Context* context, const v1::CreateTrainerRequest* request,
                         v1::CreateTrainerResponse* response) override {
    return InTurn(context, [=, this](const UnaryCall& call) -> Status {
      RONDO_ASSIGN(const Trainers::Summary summary, server_.trainers.Add(call.caller(), [&] {
        return Make(call.caller(), *request);
      }));
      spdlog::info("a trainer of model {} begins at step {}", summary.model, summary.steps);
      WriteInfo(summary, *response->mutable_trainer());
      return {};
    });
  }

  Reactor* Step(Context* context, const v1::StepRequest* request,
                v1::StepResponse* response) override {
    return OnTrainer(
        context, *request, [=, this](UnaryCall& call, Trainer& trainer) -> Result<Outcome> {
          call.set_labels({trainer.model().name, Method::kStep});
          RONDO_ASSIGN(const StepRequest step, ReadRequest(*request));
          RONDO_TRY(CheckLayout(trainer.model(), request->batch_first(), request->time_first()));
          RONDO_ASSIGN(Outcome outcome, trainer.Step(step, server_.limits));
          const StepReport& report = trainer.state().last;
          response->set_step(trainer.state().steps);
          if (report.loss) response->set_loss(*report.loss);
          response->set_gradient_norm(report.gradient_norm);
          response->set_skipped(report.skipped);
          WriteExecution(trainer.model(), outcome, *response->mutable_execution());
          return outcome;
        });
  }

  Reactor* GetWeights(Context* context, const v1::GetWeightsRequest* request,
                      v1::GetWeightsResponse* response) override {
    return OnTrainer(context, *request, [=, this](UnaryCall&, const Trainer& trainer) -> Status {
      RONDO_ASSIGN(NamedTensors weights, trainer.Weights());
      for (auto& [name, tensor] : weights) {
        (*response->mutable_weights())[name] = ToProto(std::move(tensor));
      }
      response->set_steps(trainer.state().steps);
      return CheckReplyBytes(static_cast<int64_t>(response->ByteSizeLong()), server_.limits);
    });
  }

  Reactor* SaveCheckpoint(Context* context, const v1::SaveCheckpointRequest* request,
                          v1::SaveCheckpointResponse* response) override {
    return OnTrainer(
        context, *request, [=, this](UnaryCall& call, const Trainer& trainer) -> Status {
          RONDO_ASSIGN(const TrainerState state, trainer.WholeState());
          response->set_steps(state.steps);
          return server_.storage.write_checkpoint(call.caller(), request->name(), state);
        });
  }

  Reactor* Publish(Context* context, const v1::PublishRequest* request,
                   v1::PublishResponse* response) override {
    return OnTrainer(context, *request, [=, this](UnaryCall&, const Trainer& trainer) -> Status {
      RONDO_TRY(Admit(server_, *context, Right::kAdmin));
      RONDO_ASSIGN(const int64_t version, server_.storage.publish(trainer, request->force()));
      response->set_model_version(version);
      response->set_steps(trainer.state().steps);
      return {};
    });
  }

  Reactor* ListTrainers(Context* context, const v1::ListTrainersRequest* /*request*/,
                        v1::ListTrainersResponse* response) override {
    return Start(context, [&](UnaryCall& call) {
      for (const Trainers::Summary& summary : server_.trainers.List(call.caller())) {
        WriteInfo(summary, *response->add_trainers());
      }
      call.End(Status());
      return Status();
    });
  }

  Reactor* DeleteTrainer(Context* context, const v1::DeleteTrainerRequest* request,
                         v1::DeleteTrainerResponse* /*response*/) override {
    return InTurn(context, [=, this](const UnaryCall& call) {
      return server_.trainers.Remove(call.caller(), request->trainer());
    });
  }

 private:
  Reactor* Start(Context* context, const std::function<Status(UnaryCall&)>& begin) {
    return UnaryCall::Start(
        server_, context, Right::kTrain, std::nullopt, [&](UnaryCall& call) -> Status {
          if (server_.allow_training) return begin(call);
          return Fail(Code::kFailedPrecondition,
                      "training is off; start the server with --allow-training");
        });
  }

  // On the service's own thread.
  Reactor* InTurn(Context* context, std::function<Status(const UnaryCall&)> work) {
    return Start(context, [&](UnaryCall& call) {
      worker_.Post(
          [&call, work = std::move(work)] { Perform(call, [&] { return work(call); })(); });
      return Status();
    });
  }

  Reactor* OnTrainer(Context* context, const auto& request, auto work) {
    return Start(context, [&](UnaryCall& call) {
      return server_.trainers.Post(call.caller(), request.trainer(),
                                   [&call, work](Trainer& trainer) {
                                     return Perform(call, [&] { return work(call, trainer); });
                                   });
    });
  }

  Result<Trainer> Make(const std::string& caller, const v1::CreateTrainerRequest& request) const {
    RONDO_ASSIGN(const std::shared_ptr<const Version> version,
                 server_.runtime.Find(request.model()));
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
    return Trainer::Begin(model, ReadOptimizer(request.optimizer()), frozen, precision);
  }

  Result<TrainerState> Resume(const std::string& caller,
                              const v1::CreateTrainerRequest& request) const {
    if (request.has_optimizer() || !request.frozen().empty() || !request.precision().empty()) {
      return Invalid("a checkpoint has its own optimiser, frozen tensors and precision; give none");
    }
    return server_.storage.read_checkpoint(caller, request.checkpoint());
  }

  ServerContext& server_;
  ReplyPool worker_{1};
};

}  // namespace

std::unique_ptr<grpc::Service> MakeTrainingService(ServerContext& server) {
  return std::make_unique<TrainingService>(server);
}

}  // namespace rondo

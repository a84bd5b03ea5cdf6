#include "server/runtime/training/trainer.h"

#include <algorithm>
#include <array>
#include <limits>
#include <random>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace rondo {
namespace {

std::string Describe(const NamedTensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) return "absent";
  return Format("{} {}", Name(found->second.type), ShapeText(found->second.shape));
}

Status CheckAlike(std::string_view what, const NamedTensors& got, const NamedTensors& needed) {
  for (const NamedTensors* tensors : {&needed, &got}) {
    for (const std::string& name : *tensors | std::views::keys) {
      if (Describe(got, name) == Describe(needed, name)) continue;
      return Fail(Code::kFailedPrecondition,
                  "the checkpoint does not fit the model: {} {} is {} there, and {} here", what,
                  Quoted(name), Describe(got, name), Describe(needed, name));
    }
  }
  return {};
}

std::string Describe(const Operation& operation) {
  constexpr std::array kActivations = {"relu", "tanh", "sigmoid", "softmax", "log_softmax"};
  if (const auto* linear = std::get_if<Linear>(&operation)) return "linear " + linear->weight.name;
  const auto* activation = std::get_if<Activation>(&operation);
  return activation != nullptr ? kActivations.at(std::to_underlying(*activation)) : "last step";
}

// What the weights' names and shapes leave open. Checkpoints hold it, so its form never changes.
std::string DescribeLayers(const BareStack& stack) {
  std::string text;
  if (stack.embedding) text += Format("embedding {}, ", stack.embedding->name);
  if (stack.padding_id) text += Format("padding id {}, ", *stack.padding_id);
  for (const Operation& operation : stack.before) text += Describe(operation) + ", ";
  text += Name(stack.spec.cell);
  for (const Operation& operation : stack.after) text += ", " + Describe(operation);
  return text;
}

// Notes that `state` now trains that model.
Status Adopt(const Model& model, TrainerState& state) {
  std::string layers = DescribeLayers(model.stack());
  if (!state.layers.empty() && state.layers != layers) {
    return Fail(
        Code::kFailedPrecondition,
        "the checkpoint does not fit the model: its layers are {}, and those of model {} are "
        "{}; serve the model that it was trained on",
        JsonString(state.layers), Quoted(model.name), JsonString(layers));
  }
  state.layers = std::move(layers);
  if (state.origin.hash.empty()) state.origin = {model.version, model.identity.hash};
  std::random_device random;
  state.origin.trainers.push_back(Format("{:08x}{:08x}", random(), random()));
  return {};
}

}  // namespace

Result<TrainerState> Trainer::Begin(const Model& model, const OptimizerSettings& settings,
                                    std::span<const std::string> frozen,
                                    std::optional<DType> precision) {
  RONDO_TRY(CheckHasGradients(model));
  RONDO_TRY(settings.Check());
  TrainerState state{model.name, precision.value_or(model.precision)};
  state.optimizer.settings = settings;
  state.weights = model.stack().Parameters();
  const auto names = state.weights | std::views::keys;
  for (const std::string& given : frozen) {
    auto within = names | std::views::filter([&](const std::string& name) {
                    return name == given || name.starts_with(given + ".");
                  });
    if (within.empty()) {
      return Invalid("{} cannot be frozen: model {} has no such tensor or module; it has {}",
                     Quoted(given), Quoted(model.name), Abridged(names));
    }
    state.frozen.insert(within.begin(), within.end());
  }
  for (const auto& [name, weight] : state.weights) {
    if (!state.frozen.contains(name)) state.optimizer.AddMoments(name, weight.shape);
  }
  if (state.optimizer.first_moments.empty()) return Invalid("every tensor is frozen");
  return state;
}

Result<Trainer> Trainer::Create(const Version& version, TrainerState state) {
  const Model& model = *version.model;
  RONDO_TRY(CheckHasGradients(model));
  if (state.model != model.name) {
    return Fail(Code::kFailedPrecondition, "the checkpoint is of model {}, not of {}",
                Quoted(state.model), Quoted(model.name));
  }
  RONDO_TRY(CheckAlike("the tensor", state.weights, model.stack().Parameters()));
  RONDO_TRY(Adopt(model, state));
  const std::vector frozen(state.frozen.begin(), state.frozen.end());
  RONDO_ASSIGN(const TrainerState fresh,
               Begin(model, state.optimizer.settings, frozen, state.precision));
  for (const auto moments : {&Optimizer::first_moments, &Optimizer::second_moments}) {
    RONDO_TRY(CheckAlike("a moment of", state.optimizer.*moments, fresh.optimizer.*moments));
  }
  Device& device = version.Least(&Device::jobs)->device();
  RONDO_ASSIGN(std::shared_ptr<LoadedModel> loaded,
               device.Load(version.model, [&](Backend& backend, const Model& layers) {
                 return std::make_unique<TrainingRunner>(backend, layers, state);
               }));
  state.weights = state.optimizer.first_moments = state.optimizer.second_moments = {};
  return Trainer(std::move(loaded), std::move(state));
}

const FlatParameters& Trainer::parameters() const {
  return static_cast<TrainingRunner&>(loaded_->runner()).parameters();
}

Result<NamedTensors> Trainer::Weights() const {
  NamedTensors weights;
  RONDO_TRY(loaded_->device().Perform([&] { weights = parameters().DownloadWeights(); }));
  return weights;
}

Result<TrainerState> Trainer::WholeState() const {
  TrainerState whole = state_;
  RONDO_ASSIGN(whole.weights, Weights());
  RONDO_TRY(loaded_->device().Perform([&] { parameters().DownloadMoments(whole.optimizer); }));
  return whole;
}

Result<Call> Trainer::CheckForward(const StepRequest& step, const CallLimits& limits) const {
  Request request = step.request;
  const bool given = request.dy || request.dhn || request.dcn;
  if (step.loss ? given || !request.targets : !given || request.targets) {
    return Invalid("a step needs either a loss and its targets, or some of dy, dhn and dcn");
  }
  if (step.learning_rate) RONDO_TRY(CheckLearningRate(*step.learning_rate));
  if (step.carry_state && (request.h0 || request.c0)) {
    return Invalid("a step that carries the state takes no h0 or c0");
  }
  request.f32_reply = true;
  // y goes into no message.
  const CallLimits own{limits.steps, limits.batch, std::numeric_limits<int64_t>::max()};
  RONDO_ASSIGN(Call call, Call::Check(model(), request, own));
  RONDO_TRY(CheckReplyBytes(call.batch() * model().state_bytes(), limits));
  if (!step.carry_state || state_.carried.empty()) return call;
  for (const auto& [name, tensor] : state_.carried) {
    if (!call.outputs.contains(name) || call.outputs[name] != tensor.shape) {
      return Invalid("the carried state is {}, and x has a batch of {}; begin anew without it",
                     ShapeText(tensor.shape), call.batch());
    }
    (name == "hn" ? request.h0 : request.c0) = tensor.view();
  }
  return Call::Check(model(), request, own);
}

Result<Outcome> Trainer::Step(const StepRequest& step, const CallLimits& limits) {
  if (step.step == state_.steps && step.step > 0) {
    if (state_.last_checksum == step.checksum) return Outcome{{}, device().name()};
    return Fail(Code::kFailedPrecondition,
                "the trainer has taken step {} with other data, so the next is {}; let only one "
                "program step it",
                step.step, step.step + 1);
  }
  if (step.step != state_.steps + 1) {
    return Fail(Code::kFailedPrecondition,
                "the trainer has taken {} steps, so the next is {}, not {}", state_.steps,
                state_.steps + 1, step.step);
  }
  RONDO_ASSIGN(Call call, CheckForward(step, limits));
  TrainStep train_step{
      .optimizer = state_.optimizer,
      .learning_rate = step.learning_rate.value_or(state_.optimizer.settings.learning_rate)};
  if (step.loss && step.request.targets) {
    RONDO_ASSIGN(train_step.loss,
                 MeanLoss::Check(*step.loss, model(), call, *step.request.targets));
  }
  call.bytes -= Elements(call.outputs.extract("y").mapped()) * SizeOf(DType::kF32);
  call.pass = Pass::kBackward;
  call.train_step = &train_step;
  RONDO_ASSIGN(Outcome outcome, Device::Await(std::move(call), loaded_));

  state_.last = train_step.report;
  state_.last_checksum = step.checksum;
  state_.carried = std::exchange(outcome.tensors, {});
  if (state_.last.skipped) state_.carried.clear();
  state_.optimizer.updates += state_.last.skipped ? 0 : 1;
  ++state_.steps;
  return outcome;
}

}  // namespace rondo

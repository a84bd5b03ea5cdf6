#include "server/runtime/training/trainer.h"

#include <algorithm>
#include <array>
#include <random>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "server/model/differentiable.h"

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

void AddMoments(const Model& model, TrainerState& state) {
  for (const auto& [name, weight] : state.weights) {
    const bool statistic =
        !model.is_stack() && std::ranges::contains(model.differentiable->updated, name);
    if (!statistic && !state.frozen.contains(name)) state.optimizer.AddMoments(name, weight.shape);
  }
}

// Notes that `state` now trains that model.
Status Adopt(const Model& model, TrainerState& state) {
  std::string layers = model.is_stack() ? DescribeLayers(model.stack())
                                        : "the graph " + model.differentiable->structure;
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

Result<TrainerState> FirstState(const Model& model, const OptimizerSettings& settings,
                                std::span<const std::string> frozen,
                                std::optional<DType> precision) {
  RONDO_TRY(settings.Check());
  TrainerState state{model.name, precision.value_or(model.precision)};
  state.optimizer.settings = settings;
  state.weights = WeightsOf(model);
  if (state.weights.empty()) {
    return Fail(
        Code::kFailedPrecondition,
        "model {} has no weights to train; those are constants with an axis, in f32, f16 or bf16",
        Quoted(model.name));
  }
  std::map<std::string, std::string> names = model.training.ties;
  for (const std::string& name : state.weights | std::views::keys) {
    names[name] = name;
    if (model.training.frozen.contains(name)) state.frozen.insert(name);
  }
  for (const std::string& given : frozen) {
    auto within = names | std::views::filter([&](const auto& name) {
                    return (name.first == given || name.first.starts_with(given + ".")) &&
                           state.weights.contains(name.second);
                  }) |
                  std::views::values;
    if (within.empty()) {
      return Invalid("{} cannot be frozen: model {} has no such tensor or module; it has {}",
                     Quoted(given), Quoted(model.name), Abridged(state.weights | std::views::keys));
    }
    state.frozen.insert(within.begin(), within.end());
  }
  AddMoments(model, state);
  return state;
}

}  // namespace

Result<TrainerState> Trainer::Begin(const Model& model, const OptimizerSettings& settings,
                                    std::span<const std::string> frozen,
                                    std::optional<DType> precision) {
  RONDO_TRY(CheckHasGradients(model));
  if (!model.training.refusal.empty()) {
    return Fail(Code::kFailedPrecondition, "model {} would not train as its module does: {}",
                Quoted(model.name), JsonString(model.training.refusal));
  }
  return FirstState(model, settings, frozen, precision);
}

Result<Trainer> Trainer::Create(const Version& version, TrainerState state) {
  const Model& model = *version.model;
  RONDO_TRY(CheckHasGradients(model));
  if (state.model != model.name) {
    return Fail(Code::kFailedPrecondition, "the checkpoint is of model {}, not of {}",
                Quoted(state.model), Quoted(model.name));
  }
  RONDO_ASSIGN(TrainerState fresh,
               FirstState(model, state.optimizer.settings, {}, state.precision));
  RONDO_TRY(CheckAlike("the tensor", state.weights, fresh.weights));
  RONDO_TRY(Adopt(model, state));
  fresh.frozen = state.frozen;
  fresh.optimizer = {state.optimizer.settings};
  AddMoments(model, fresh);
  if (fresh.optimizer.first_moments.empty()) return Invalid("every tensor is frozen");
  for (const auto moments : {&Optimizer::first_moments, &Optimizer::second_moments}) {
    RONDO_TRY(CheckAlike("a moment of", state.optimizer.*moments, fresh.optimizer.*moments));
  }
  Device& device = version.Least(&Device::jobs)->device();
  RONDO_ASSIGN(std::shared_ptr<LoadedModel> loaded,
               device.Load(version.model, [&](Backend& backend, const Model& layers) {
                 return (layers.is_stack() ? MakeStackTrainer : MakeGraphTrainer)(backend, layers,
                                                                                  state);
               }));
  state.weights = state.optimizer.first_moments = state.optimizer.second_moments = {};
  return Trainer(std::move(loaded), std::move(state));
}

uint32_t Trainer::NextKey() const {
  uint32_t key = 0;
  for (const uint64_t number : {state_.seed, static_cast<uint64_t>(state_.steps)})
    key = rondo::NextKey(rondo::NextKey(key, static_cast<uint32_t>(number)),
                         static_cast<uint32_t>(number >> 32));
  return key;
}

Result<NamedTensors> Trainer::Weights() const {
  NamedTensors weights;
  RONDO_TRY(loaded_->device().Perform([&] { weights = runner().parameters().DownloadWeights(); }));
  return weights;
}

Result<TrainerState> Trainer::WholeState() const {
  TrainerState whole = state_;
  RONDO_ASSIGN(whole.weights, Weights());
  RONDO_TRY(
      loaded_->device().Perform([&] { runner().parameters().DownloadMoments(whole.optimizer); }));
  return whole;
}

Result<Outcome> Trainer::Evaluate(const StepRequest& step, bool training,
                                  const CallLimits& limits) const {
  RONDO_ASSIGN(Call call, CheckStepCall(model(), step, Pass::kForward, state_.carried, limits));
  TrainStep train_step{.optimizer = state_.optimizer};
  if (training) train_step.key = NextKey();
  RONDO_TRY(runner().Begin(train_step, call));
  return Device::Await(std::move(call), loaded_);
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
  RONDO_ASSIGN(Call call, CheckStepCall(model(), step, Pass::kBackward, state_.carried, limits));
  TrainStep train_step{step.loss, step.request.targets, state_.optimizer,
                       step.learning_rate.value_or(state_.optimizer.settings.learning_rate),
                       NextKey()};
  RONDO_TRY(runner().Begin(train_step, call));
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

// A private copy of a model that learns.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "server/model/training/training_runner.h"
#include "server/runtime/device.h"
#include "server/runtime/runtime.h"
#include "server/runtime/training/step_call.h"

namespace rondo {

// Its weights and moments stay on its device, and each step is a job there, among all others. The
// calling thread waits for it. Not thread-safe. The device outlives it.
class Trainer {
 public:
  // The state in which training of that model begins. `frozen` names tensors or modules.
  static Result<TrainerState> Begin(const Model& model, const OptimizerSettings& settings,
                                    std::span<const std::string> frozen,
                                    std::optional<DType> precision);

  // Takes the layers from `version`, and fails where the state does not fit them.
  static Result<Trainer> Create(const Version& version, TrainerState state);

  // Without the weights and the moments, which the two below fetch.
  const TrainerState& state() const { return state_; }
  Result<NamedTensors> Weights() const;
  Result<TrainerState> WholeState() const;

  // The one that it began with.
  const Model& model() const { return loaded_->model(); }
  const Device& device() const { return loaded_->device(); }

  // The result has the times, and state().last the rest. An error changes nothing.
  Result<Outcome> Step(const StepRequest& step, const CallLimits& limits);
  // Runs forward. With `training`, it computes as the next step will.
  Result<Outcome> Evaluate(const StepRequest& step, bool training, const CallLimits& limits) const;

 private:
  Trainer(std::shared_ptr<LoadedModel> loaded, TrainerState state)
      : loaded_(std::move(loaded)), state_(std::move(state)) {}

  TrainingRunner& runner() const { return static_cast<TrainingRunner&>(loaded_->runner()); }
  // Of the next step's random numbers.
  uint32_t NextKey() const;

  std::shared_ptr<LoadedModel> loaded_;
  TrainerState state_;
};

}  // namespace rondo

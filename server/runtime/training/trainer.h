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

namespace rondo {

struct StepRequest {
  int64_t step = 0;
  Request request;  // The inputs, and the targets or else the gradients at the outputs.
  bool carry_state = false;
  std::optional<LossKind> loss;
  std::optional<double> learning_rate;
  uint32_t checksum = 0;  // Of all but the number. It tells a retry from another step.
};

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

 private:
  Trainer(std::shared_ptr<LoadedModel> loaded, TrainerState state)
      : loaded_(std::move(loaded)), state_(std::move(state)) {}

  const FlatParameters& parameters() const;
  Result<Call> CheckForward(const StepRequest& step, const CallLimits& limits) const;

  std::shared_ptr<LoadedModel> loaded_;
  TrainerState state_;
};

}  // namespace rondo

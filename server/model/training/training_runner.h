// Runs a trainer's steps on a back end: both passes, the loss and the update.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "server/model/runner.h"
#include "server/model/training/flat_parameters.h"
#include "server/model/training/loss.h"

namespace rondo {

// What makes a call a trainer's. One that runs only forward changes nothing.
struct TrainStep {
  std::optional<LossSettings> loss;  // Without one, the call has the gradients at the outputs.
  std::optional<TensorView> targets;
  const Optimizer& optimizer;
  double learning_rate = 0;
  std::optional<uint32_t>
      key;  // Of its dropout. Absent where it computes as the served model does.

  // The runner sets these.
  std::optional<MeanLoss> mean;
  StepReport report;
};

// A batch is one call with a TrainStep. The reply to a step is its final states. A step that fails
// or is skipped leaves the weights and the moments as they were.
class TrainingRunner : public ModelRunner {
 public:
  const FlatParameters& parameters() const { return parameters_; }

  // Sets the call's TrainStep, once the call has its inputs and any gradients at the outputs.
  virtual Status Begin(TrainStep& step, Call& call) const = 0;

  Resumable Explain(const Call& /*call*/, int64_t /*streams*/, std::string& /*text*/) override {
    co_return;
  }

 protected:
  TrainingRunner(Backend& backend, const TrainerState& state)
      : backend_(backend), parameters_(backend, state) {}

  Backend& backend() const { return backend_; }
  // Once the gradients are there. Fills in the report, and returns whether it has changed anything.
  bool Update(TrainStep& step, const Matrix& losses, const std::set<std::string>& idle = {});

 private:
  Backend& backend_;
  FlatParameters parameters_;
};

// The back end and the model, which gives the layers, outlive these.
std::unique_ptr<TrainingRunner> MakeStackTrainer(Backend& backend, const Model& model,
                                                 const TrainerState& state);
std::unique_ptr<TrainingRunner> MakeGraphTrainer(Backend& backend, const Model& model,
                                                 const TrainerState& state);

}  // namespace rondo

// Runs a trainer's steps on a back end: both passes, the loss and the update.
#pragma once

#include <optional>

#include "server/model/runner.h"
#include "server/model/stack/network.h"
#include "server/model/training/flat_parameters.h"
#include "server/model/training/loss.h"

namespace rondo {

// What makes a call a step.
struct TrainStep {
  std::optional<MeanLoss> loss;  // Without one, the call has the gradients at the outputs.
  const Optimizer& optimizer;
  double learning_rate = 0;
  StepReport report;  // The runner's answer.
};

// A batch is one call with a TrainStep, whose reply is "hn" and "cn". A step that fails or is
// skipped leaves the weights and the moments as they were.
class TrainingRunner final : public ModelRunner {
 public:
  // The back end and the model, which gives the layers, outlive it.
  TrainingRunner(Backend& backend, const Model& model, const TrainerState& state)
      : backend_(backend),
        model_(model.stack()),
        network_(backend, model_, state.precision),
        parameters_(backend, state) {}

  const FlatParameters& parameters() const { return parameters_; }

  Resumable Load() override { return network_.Load(); }
  std::string_view kernel(Pass pass, int64_t batch, int64_t steps) const override {
    return network_.kernel(pass, batch, steps);
  }
  Resumable Explain(const Call& /*call*/, int64_t streams, std::string& text) override {
    text = network_.Explain(streams, false);
    co_return;
  }
  Resumable Run(std::span<const Call* const> calls, std::span<Reply> replies) override;

 private:
  // Gives the gradient at y, and with a loss that of each row.
  Resumable Score(const Batch& batch, const TrainStep& train_step, const Matrix& y, Buffer& dy,
                  Buffer& losses);
  void Update(TrainStep& train_step, const Matrix& losses);

  Backend& backend_;
  const BareStack& model_;
  Network network_;
  FlatParameters parameters_;
};

}  // namespace rondo

#include "server/model/training/training_runner.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace rondo {

using std::ranges::elements_of;
using Rows = Batch::Rows;

Resumable TrainingRunner::Run(std::span<const Call* const> calls, std::span<Reply> replies) {
  TrainStep& train_step = *calls[0]->train_step;

  co_yield elements_of(network_.Replace(std::bind_front(&FlatParameters::weight, &parameters_)));
  Network::Trace trace(network_, Batch::PackingOf(calls), Pass::kBackward);
  const Batch batch(backend_, calls, replies, trace.packing, model_.spec.count());
  StateBuffers states;
  co_yield elements_of(network_.GatherState(batch, {"h0", "c0"}, states));
  co_yield elements_of(network_.Forward(batch, states.state(), trace));
  if (!backend_.ok()) co_return;
  Buffer gradient, losses;
  co_yield elements_of(Score(batch, train_step, trace.y(), gradient, losses));

  parameters_.ZeroGradients();
  const GradientSums sums = [&](const std::string& name, Extent) {
    return parameters_.gradient(name);
  };
  co_yield elements_of(network_.Backward(batch, gradient, trace, sums));
  if (!backend_.ok()) co_return;

  // The host first waits for the device here.
  co_yield elements_of(batch.MakeReplies());
  co_yield elements_of(Network::ScatterState(batch, states, {"hn", "cn"}));
  Update(train_step, losses);
}

Resumable TrainingRunner::Score(const Batch& batch, const TrainStep& train_step, const Matrix& y,
                                Buffer& dy, Buffer& losses) {
  const Rows rows = network_.y_rows();
  if (!train_step.loss) {
    co_yield elements_of(batch.Gather("dy", rows, y.columns, dy));
    co_return;
  }
  const auto [loss, count] = *train_step.loss;
  Buffer targets;
  if (loss == Loss::kSquaredError) {
    co_yield elements_of(batch.Gather("targets", rows, y.columns, targets));
  } else {
    targets = backend_.Upload(batch.Classes(rows));
  }
  Buffer wide;
  dy = backend_.Allocate(DType::kF32, {y.rows, y.columns});
  losses = backend_.Allocate(DType::kF32, {y.rows, 1});
  backend_.Score({loss, backend_.Dense(y, DType::kF32, wide), targets,
                  1 / static_cast<float>(count), losses, dy});
}

void TrainingRunner::Update(TrainStep& train_step, const Matrix& losses) {
  StepReport& report = train_step.report;
  if (train_step.loss) {
    report.loss = std::ranges::fold_left(backend_.DownloadFloats(losses), 0.0, std::plus()) /
                  static_cast<double>(train_step.loss->count);
  }
  report.gradient_norm = parameters_.GradientNorm();
  report.skipped = !std::isfinite(report.gradient_norm + report.loss.value_or(0));
  if (report.skipped) return;
  parameters_.Descend(
      train_step.optimizer.NextDescent(report.gradient_norm, train_step.learning_rate));
}

}  // namespace rondo

#include "server/model/training/training_runner.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace rondo {

bool TrainingRunner::Update(TrainStep& step, const Matrix& losses,
                            const std::set<std::string>& idle) {
  StepReport& report = step.report;
  report.gradient_norm = parameters_.GradientNorm();
  if (step.mean) {
    report.loss = std::ranges::fold_left(backend_.DownloadFloats(losses), 0.0, std::plus()) /
                  static_cast<double>(step.mean->count);
  }
  report.skipped = !std::isfinite(report.gradient_norm + report.loss.value_or(0));
  if (report.skipped || !backend_.ok()) return false;
  parameters_.Descend(step.optimizer.NextDescent(report.gradient_norm, step.learning_rate), idle);
  return true;
}

}  // namespace rondo

#include "server/model/training/loss.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace rondo {
namespace {

constexpr int64_t kIgnoredClass = -100;

Status CheckSettings(const LossSettings& settings, int64_t width) {
  if (settings.huber_delta && settings.kind != Loss::kHuber)
    return Invalid("a delta is for the Huber loss alone");
  if (const double delta = settings.huber_delta.value_or(1);
      std::isnan(delta) || delta <= 0 || delta >= 1e30)
    return Invalid("the Huber loss's delta is {}; it needs to be positive", delta);
  if (settings.kind != Loss::kQuantile)
    return settings.quantiles.empty() ? Status()
                                      : Invalid("quantiles are for the quantile loss alone");
  const auto sound = [](float quantile) { return quantile > 0 && quantile < 1; };
  if (std::ssize(settings.quantiles) == width && std::ranges::all_of(settings.quantiles, sound))
    return {};
  return Invalid(
      "there are {} quantiles; the loss needs {}, one for each value along the output's "
      "last axis, and each between 0 and 1",
      settings.quantiles.size(), width);
}

Result<int64_t> CountClasses(const Model& model, const MeanLoss::Output& y, const Shape& shape,
                             int64_t width, const TensorView& targets) {
  if (!IsIndex(targets.type) || targets.shape != shape) {
    return Invalid("targets is {} {}; cross-entropy needs class indices, as i32 or i64 {}",
                   Name(targets.type), ShapeText(targets.shape), ShapeText(shape));
  }
  int64_t count = 0;
  for (const int32_t row : y.rows) {
    const int64_t target = targets.IntegerAt(row);
    if (target == kIgnoredClass) continue;
    if (target < 0 || target >= width) {
      return Invalid("targets has the class {}; model {} has classes from 0 to {}", target,
                     Quoted(model.name), width - 1);
    }
    ++count;
  }
  return count;
}

}  // namespace

Result<MeanLoss> MeanLoss::Check(const LossSettings& settings, const Model& model, const Output& y,
                                 const std::optional<TensorView>& targets) {
  const int64_t width = y.shape.empty() ? 1 : y.shape.back();
  RONDO_TRY(CheckSettings(settings, width));
  MeanLoss loss{settings.kind, std::ssize(y.rows) * width, settings.quantiles,
                static_cast<float>(settings.huber_delta.value_or(1))};
  if (!targets) return loss;
  Shape outer(y.shape.begin(), y.shape.end() - (y.shape.empty() ? 0 : 1));
  if (OfClasses(loss.each)) {
    if (y.probabilities) loss.each = Loss::kCrossEntropyOfProbabilities;
    RONDO_ASSIGN(loss.count, CountClasses(model, y, outer, width, *targets));
  } else if (loss.each == Loss::kQuantile) {
    if (targets->shape.size() > outer.size()) outer.push_back(1);
    RONDO_TRY(CheckFloats(model, "targets", targets, outer,
                          "the shape of y, with one value for all its quantiles"));
  } else {
    RONDO_TRY(CheckFloats(model, "targets", targets, y.shape, "the shape of y"));
  }
  return loss;
}

void MeanLoss::Score(Backend& backend, const Matrix& y, const Matrix& targets, Buffer& dy,
                     Buffer& losses) const {
  dy = backend.Allocate(DType::kF32, {y.rows, y.columns});
  losses = backend.Allocate(DType::kF32, {y.rows, 1});
  backend.Score({each, y, targets, 1 / static_cast<float>(count), losses, dy,
                 backend.Upload(quantiles, {1, std::ssize(quantiles)}), huber_delta});
}

std::vector<int32_t> RowsWithSteps(const Call& call, int64_t each) {
  std::vector<int32_t> rows;
  rows.reserve(call.tokens * each);
  for (int64_t position = 0; position < call.steps * call.batch(); ++position) {
    const int64_t row = call.batch_first ? position / call.steps : position % call.batch();
    const int64_t step = call.batch_first ? position % call.steps : position / call.batch();
    for (int64_t at = 0; at < each && step < call.lengths[row]; ++at)
      rows.push_back(static_cast<int32_t>(position * each + at));
  }
  return rows;
}

}  // namespace rondo

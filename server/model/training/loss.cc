#include "server/model/training/loss.h"

#include <algorithm>
#include <ranges>

#include "base/text.h"

namespace rondo {
namespace {

constexpr int64_t kIgnoredClass = -100;

bool EndsInSoftmax(const Model& model) {
  for (const Operation& operation : model.stack().after | std::views::reverse) {
    if (std::holds_alternative<LastStep>(operation)) continue;
    const auto* activation = std::get_if<Activation>(&operation);
    return activation != nullptr && *activation == Activation::kSoftmax;
  }
  return false;
}

}  // namespace

Result<MeanLoss> MeanLoss::Check(LossKind kind, const Model& model, const Call& forward,
                                 const TensorView& targets) {
  const bool last_step = model.signature.last_step;
  const auto rows_of = [&](int64_t row) {
    return last_step ? std::min<int64_t>(forward.lengths[row], 1) : forward.lengths[row];
  };
  Shape shape = forward.outputs.at("y");
  const int64_t width = shape.back();
  MeanLoss loss;
  if (kind == LossKind::kMeanSquaredError) {
    RONDO_TRY(CheckFloats(model, "targets", targets, shape, "the shape of y"));
    for (int64_t row = 0; row < forward.batch(); ++row) loss.count += rows_of(row) * width;
    return loss;
  }
  shape.pop_back();
  if (!IsIndex(targets.type) || targets.shape != shape) {
    return Invalid("targets is {} {}; cross-entropy needs class indices, as i32 or i64 {}",
                   Name(targets.type), ShapeText(targets.shape), ShapeText(shape));
  }
  loss.each =
      EndsInSoftmax(model) ? Loss::kCrossEntropyOfProbabilities : Loss::kCrossEntropyOfLogits;
  for (int64_t row = 0; row < forward.batch(); ++row) {
    for (int64_t step = 0; step < rows_of(row); ++step) {
      const int64_t target = targets.IntegerAt(last_step ? row : forward.Position(row, step));
      if (target == kIgnoredClass) continue;
      if (target < 0 || target >= width) {
        return Invalid("targets has the class {}; model {} has classes from 0 to {}", target,
                       Quoted(model.name), width - 1);
      }
      ++loss.count;
    }
  }
  return loss;
}

}  // namespace rondo

// Checks a step's targets against its output, and scores that.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/result.h"
#include "kernels/backend.h"
#include "server/model/call.h"

namespace rondo {

struct LossSettings {
  Loss kind = Loss::kSquaredError;  // A cross-entropy is of logits here.
  std::string output;               // Empty for the only one.
  std::vector<float> quantiles;
  std::optional<double> huber_delta;
};

// A mean over all that is not padding, nor a class of -100. A row of y is its last axis.
struct MeanLoss {
  struct Output {
    Shape shape;
    std::span<const int32_t> rows;  // Those that are no padding.
    bool probabilities = false;
  };

  static Result<MeanLoss> Check(const LossSettings& settings, const Model& model, const Output& y,
                                const std::optional<TensorView>& targets);

  // Of the targets' rows, where those are floats.
  int64_t target_width(int64_t y_width) const {
    return each == Loss::kMean ? 0 : each == Loss::kQuantile ? 1 : y_width;
  }
  // An operation of the back end. Gives the gradient at y, and each row's loss.
  void Score(Backend& backend, const Matrix& y, const Matrix& targets, Buffer& dy,
             Buffer& losses) const;

  Loss each = Loss::kSquaredError;
  int64_t count = 0;  // Of its terms. With none, the mean is NaN.
  std::vector<float> quantiles;
  float huber_delta = 1;
};

// The rows of an output that are no padding, where it has `each` for every step of the call.
std::vector<int32_t> RowsWithSteps(const Call& call, int64_t each);

}  // namespace rondo

// What training needs of a back end, besides the two passes. nvcc reads this header.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/matrix.h"
#include "kernels/random.h"

namespace rondo {

enum class Loss : uint8_t {
  kSquaredError,
  kAbsoluteError,
  kHuber,
  kQuantile,
  kBinaryOfLogits,
  kBinaryOfProbabilities,
  kMean,                  // Of y itself.
  kCrossEntropyOfLogits,  // A log-softmax's output is logits too.
  kCrossEntropyOfProbabilities,
};

constexpr bool OfClasses(Loss loss) { return loss >= Loss::kCrossEntropyOfLogits; }

// No matrices overlap, and all but class indices are f32.
struct Scoring {
  struct Term {
    float loss = 0, slope = 0;
  };

  // For a loss that is not of classes. Its limits are PyTorch's.
  constexpr Term TermAt(int64_t row, int64_t column) const {
    const float got = y.row(row)[column];
    if (loss == Loss::kMean) return {got, 1};
    const float want = targets.row(row)[loss == Loss::kQuantile ? 0 : column], miss = got - want;
    const float sign = miss > 0 ? 1.0F : miss < 0 ? -1.0F : miss;
    const auto at_least = [](float value, float least) { return value < least ? least : value; };
    switch (loss) {
      case Loss::kAbsoluteError:
        return {sign * miss, sign};
      case Loss::kHuber:
        if (sign * miss <= huber_delta) return {miss * miss / 2, miss};
        return {huber_delta * (sign * miss - huber_delta / 2), huber_delta * sign};
      case Loss::kQuantile: {
        const float slope = (sign + 1) / 2 - quantiles.row()[column];
        return {slope * miss, slope};
      }
      case Loss::kBinaryOfLogits:
        return {at_least(got, 0) - got * want + log1pf(expf(-fabsf(got))),
                1 / (1 + expf(-got)) - want};
      case Loss::kBinaryOfProbabilities:
        return {-want * at_least(logf(got), -100) - (1 - want) * at_least(log1pf(-got), -100),
                miss / at_least(got * (1 - got), 1e-12F)};
      default:
        return {miss * miss, 2 * miss};
    }
  }

  Loss loss = Loss::kSquaredError;
  Matrix y;
  // Like y. For quantiles a column, and for classes one of i32, where a negative class counts for
  // nothing.
  Matrix targets;
  float scale = 1;
  Matrix losses;     // Written: a column with each row's sum.
  Matrix dy;         // Written: the gradient of that sum, times `scale`.
  Matrix quantiles;  // A row, with one for each column of y.
  float huber_delta = 1;
};

// Zeroes that share of some values, and scales the rest up. The same key picks the same ones.
struct Dropout {
  constexpr float FactorAt(int64_t row, int64_t column) const {
    const uint32_t own = NextKey(key, static_cast<uint32_t>(row));
    return Uniform(own, static_cast<uint32_t>(column)) < rate ? 0 : 1 / (1 - rate);
  }
  // For one of several places in a model.
  constexpr Dropout At(int64_t place) const {
    return {rate, NextKey(key, static_cast<uint32_t>(place))};
  }

  float rate = 0;
  uint32_t key = 0;
};

// Group i is the rows `members[starts[i]]` up to `members[starts[i + 1] - 1]`, and goes to row
// `to_rows[i]`. All three are columns of i32, and no row is written twice.
struct Groups {
  Matrix members, starts, to_rows;
};

// One update of each weight, by SGD with momentum or by Adam.
struct Descent {
  // `root` takes a square root.
  constexpr void Apply(int64_t at, auto root) const {
    float& weight = weights.row()[at];
    float& first = first_moments.row()[at];
    const float gradient = gradients.row()[at] * scale + decay * weight;
    if (second_moments.empty()) {
      first = momentum * first + gradient;
      weight -= rate * first;
      return;
    }
    float& second = second_moments.row()[at];
    first += forget1 * (gradient - first);
    second += forget2 * (gradient * gradient - second);
    weight = weight * shrink - rate * first / (root(second) * unbias + epsilon);
  }

  // f32, of one size and without gaps. SGD has no second moments.
  Matrix gradients, weights, first_moments, second_moments;
  float rate = 0, scale = 1, decay = 0;
  float momentum = 0;
  float shrink = 1, forget1 = 0, forget2 = 0, unbias = 1, epsilon = 0;
};

}  // namespace rondo

#include "kernels/cpu/learning.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <ranges>
#include <span>

namespace rondo::cpu {
namespace {

using Row = std::span<float>;

Row RowOf(const Matrix& matrix, int64_t row) { return {matrix.row(row), size_t(matrix.columns)}; }

// Each returns one row's loss, and writes its gradient times `scale`.

double SumTerms(const Scoring& scoring, int64_t row) {
  double sum = 0;
  for (int64_t column = 0; column < scoring.y.columns; ++column) {
    const Scoring::Term term = scoring.TermAt(row, column);
    sum += term.loss;
    scoring.dy.row(row)[column] = term.slope * scoring.scale;
  }
  return sum;
}

double CrossEntropy(Loss loss, Row y, int32_t target, float scale, Row dy) {
  std::ranges::fill(dy, 0);
  if (target < 0) return 0;
  if (loss == Loss::kCrossEntropyOfProbabilities) {
    const float probability = std::max(y[target], std::numeric_limits<float>::min());
    dy[target] = -scale / probability;
    return -std::log(probability);
  }
  const float most = std::ranges::max(y);
  double sum = 0;
  for (auto [logit, gradient] : std::views::zip(y, dy)) sum += gradient = std::exp(logit - most);
  for (float& gradient : dy) gradient *= scale / static_cast<float>(sum);
  dy[target] -= scale;
  return std::log(sum) - (y[target] - most);
}

}  // namespace

void SumGroups(const Matrix& from, const Groups& groups, const Matrix& to) {
  const auto at = [](const Matrix& column, int64_t row) { return *column.row<int32_t>(row); };
  for (int64_t group = 0; group < groups.to_rows.rows; ++group) {
    const Row sum = RowOf(to, at(groups.to_rows, group));
    for (int64_t i = at(groups.starts, group); i < at(groups.starts, group + 1); ++i) {
      std::ranges::transform(sum, RowOf(from, at(groups.members, i)), sum.begin(), std::plus());
    }
  }
}

void SumSquares(const Matrix& from, const Matrix& to) {
  for (int64_t row = 0; row < from.rows; ++row) {
    double sum = 0;
    for (const float value : RowOf(from, row)) sum += double{value} * value;
    *to.row(row) = static_cast<float>(sum);
  }
}

void Score(const Scoring& scoring) {
  for (int64_t row = 0; row < scoring.y.rows; ++row) {
    *scoring.losses.row(row) = static_cast<float>(
        OfClasses(scoring.loss)
            ? CrossEntropy(scoring.loss, RowOf(scoring.y, row), *scoring.targets.row<int32_t>(row),
                           scoring.scale, RowOf(scoring.dy, row))
            : SumTerms(scoring, row));
  }
}

void Drop(const Dropout dropout, const Matrix& values) {
  for (int64_t row = 0; row < values.rows; ++row) {
    for (auto [column, value] : std::views::enumerate(RowOf(values, row)))
      value *= dropout.FactorAt(row, column);
  }
}

// By value, so that the compiler knows that no store changes the settings.
void Descend(const Descent descent) {
  for (int64_t at = 0; at < descent.weights.size(); ++at) {
    descent.Apply(at, [](float value) { return std::sqrt(value); });
  }
}

}  // namespace rondo::cpu

// The operations of training, on each back end, against their formulas.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "kernels/accuracy.h"
#include "kernels/testing/backends.h"

namespace rondo::testing {
namespace {

using Floats = std::vector<float>;

// Neither fills whole warps or blocks.
constexpr Extent kExtent{37, 70};

class Learning : public BackendTest, public ::testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { Open(GetParam()); }

  Floats Random(float least = -3, float most = 3) {
    Floats values(kExtent.size());
    for (float& value : values) value = std::uniform_real_distribution(least, most)(random_);
    return values;
  }
  Buffer Put(const Floats& values) const { return backend().Upload(values, kExtent); }

  void ExpectClose(const Matrix& got, const Floats& want) const {
    const Floats values = backend().DownloadFloats(got);
    ASSERT_TRUE(backend().Finish());
    EXPECT_LE(RelativeError(values, want), 1e-6);
  }

  void ExpectScore(Loss loss, const Floats& y, const Matrix& targets, const Floats& losses,
                   const Floats& dy) {
    const Buffer got_dy = Put(Random());
    const Buffer got_losses = backend().Upload(Random(), {kExtent.rows, 1});
    backend().Score({loss, Put(y), targets, 0.5, got_losses, got_dy});
    ExpectClose(got_losses, losses);
    ExpectClose(got_dy, dy);
  }

 private:
  std::minstd_rand random_;
};

TEST_P(Learning, SquaredErrorAndSquaresAreSummedByRow) {
  const Floats y = Random(), targets = Random();
  Floats misses(y.size()), sums(kExtent.rows);
  for (size_t at = 0; at < y.size(); ++at) {
    misses[at] = y[at] - targets[at];
    sums[at / kExtent.columns] += misses[at] * misses[at];
  }
  ExpectScore(Loss::kSquaredError, y, Put(targets), sums, misses);
  const Buffer squares = backend().Upload(Random(), {kExtent.rows, 1});
  backend().SumSquares(Put(misses), squares);
  ExpectClose(squares, sums);
}

TEST_P(Learning, DropoutPicksTheSameValuesOnEveryBackEnd) {
  const Dropout dropout{0.25, 7};
  Floats values = Random();
  const Buffer dropped = Put(values);
  backend().Drop(dropout, dropped);
  for (int64_t at = 0; at < kExtent.size(); ++at)
    values[at] *= dropout.FactorAt(at / kExtent.columns, at % kExtent.columns);
  ExpectClose(dropped, values);
}

TEST_P(Learning, CrossEntropyTakesLargeLogitsOrProbabilitiesAndPassesOverNegativeClasses) {
  const Floats logits = Random(500, 506);
  Floats shares(logits.size()), losses(kExtent.rows), of_logits = shares, of_shares = shares;
  std::vector<int32_t> classes(kExtent.rows);
  for (int32_t row = 0; row < kExtent.rows; ++row) {
    const int64_t first = row * kExtent.columns, end = first + kExtent.columns;
    double sum = 0;
    for (int64_t at = first; at < end; ++at) sum += std::exp(double{logits[at]});
    for (int64_t at = first; at < end; ++at) {
      shares[at] = static_cast<float>(std::exp(double{logits[at]}) / sum);
    }
    classes[row] = row % 5 == 0 ? -100 : row * 23 % 70;
    if (classes[row] < 0) continue;
    const int64_t right = first + classes[row];
    losses[row] = -std::log(shares[right]);
    for (int64_t at = first; at < end; ++at) of_logits[at] = shares[at] / 2;
    of_logits[right] -= 0.5;
    of_shares[right] = -0.5F / shares[right];
  }
  const Buffer targets = backend().Upload(classes);
  ExpectScore(Loss::kCrossEntropyOfLogits, logits, targets, losses, of_logits);
  ExpectScore(Loss::kCrossEntropyOfProbabilities, shares, targets, losses, of_shares);
}

TEST_P(Learning, EachGroupIsAddedToItsRow) {
  const Floats from = Random();
  Floats want = Random();
  const Buffer to = Put(want);
  std::vector<int32_t> members(kExtent.rows);
  std::iota(members.rbegin(), members.rend(), 0);
  const std::vector<int32_t> starts = {0, 1, 30, 37}, rows = {5, 0, 36};
  for (size_t group = 0; group < rows.size(); ++group) {
    for (int64_t at = starts[group] * kExtent.columns; at < starts[group + 1] * kExtent.columns;
         ++at) {
      const auto [member, column] = std::div(at, kExtent.columns);
      want[rows[group] * kExtent.columns + column] +=
          from[members[member] * kExtent.columns + column];
    }
  }
  backend().SumGroups(
      Put(from), {backend().Upload(members), backend().Upload(starts), backend().Upload(rows)}, to);
  ExpectClose(to, want);
}

TEST_P(Learning, ADescentMovesEveryWeightAndItsMoments) {
  for (const bool adam : {false, true}) {
    const Floats gradients = Random();
    Floats weights = Random(), first = Random(), second = Random(0);
    const Buffer got = Put(weights), got_first = Put(first);
    const Buffer got_second = adam ? Put(second) : Buffer();
    backend().Descend(
        {Put(gradients), got, got_first, got_second, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9});
    for (size_t at = 0; at < weights.size(); ++at) {
      const float gradient = 0.2F * gradients[at] + 0.3F * weights[at];
      first[at] = 0.4F * first[at] + (adam ? 0.6F : 1) * gradient;
      second[at] = 0.3F * second[at] + 0.7F * gradient * gradient;
      weights[at] =
          adam ? 0.5F * weights[at] - 0.1F * first[at] / (0.8F * std::sqrt(second[at]) + 0.9F)
               : weights[at] - 0.1F * first[at];
    }
    ExpectClose(got, weights);
    ExpectClose(got_first, first);
    if (adam) ExpectClose(got_second, second);
  }
}

INSTANTIATE_TEST_SUITE_P(, Learning, ::testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace rondo::testing

// On Hopper, products of this size go through split_product.h.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/accuracy.h"
#include "kernels/testing/backends.h"

namespace rondo::testing {
namespace {

class SplitProduct : public BackendTest {
 protected:
  void SetUp() override { Open("cuda"); }
};

// Each size is past one piece, and far outside f16's range. A sample of the results is checked.
TEST_F(SplitProduct, IsAsAccurateAsF32InEveryLayout) {
  constexpr int64_t kRows = 4104, kColumns = 4112, kDepth = 1048;
  std::mt19937 random(1);
  const auto draw = [&](int64_t count, float scale) {
    std::vector<float> values(count);
    std::ranges::generate(values,
                          [&] { return std::normal_distribution<float>(0, scale)(random); });
    return values;
  };
  const std::vector<float> a = draw(kRows * kDepth, 1e-25F), b = draw(kDepth * kColumns, 1e15F);
  const std::vector<float> initial = draw(kRows * kColumns, 1e-9F);
  for (const Backend::MultiplyOptions options :
       {Backend::MultiplyOptions{false, true, false}, {true, false, true}, {}}) {
    const Buffer left =
        backend().Upload(a, options.transpose_a ? Extent{kDepth, kRows} : Extent{kRows, kDepth});
    const Buffer right = backend().Upload(
        b, options.transpose_b ? Extent{kColumns, kDepth} : Extent{kDepth, kColumns});
    const Buffer to = backend().Upload(initial, {kRows, kColumns});
    backend().Multiply(left, right, to, options);
    const std::vector<float> all = backend().DownloadFloats(to);
    ASSERT_TRUE(backend().Finish());
    std::vector<double> got, want;
    for (int64_t at = std::ssize(all) - 1; at >= 0; at -= 997) {
      const int64_t row = at / kColumns, column = at % kColumns;
      double sum = options.add ? initial[at] : 0;
      for (int64_t k = 0; k < kDepth; ++k) {
        sum += double{a[options.transpose_a ? k * kRows + row : row * kDepth + k]} *
               b[options.transpose_b ? column * kDepth + k : k * kColumns + column];
      }
      got.push_back(all[at]);
      want.push_back(sum);
    }
    EXPECT_LT(RelativeError(got, want), BoundsOf(DType::kF32).outputs / 4);
  }
}

TEST_F(SplitProduct, WhatIsNotFiniteStaysWhatItIs) {
  constexpr int64_t kSize = 4096, kDepth = 256;
  std::vector<float> a(kSize * kDepth, 1);
  a[3] = INFINITY, a[kDepth] = -INFINITY, a[2 * kDepth + 8] = NAN;
  const Buffer left = backend().Upload(a, {kSize, kDepth});
  const Buffer right = backend().Upload(std::vector<float>(a.size(), 2), {kDepth, kSize});
  const Buffer to = backend().Zeros({kSize, kSize});
  backend().Multiply(left, right, to, {});
  const std::vector<float> all = backend().DownloadFloats(to);
  ASSERT_TRUE(backend().Finish());
  EXPECT_EQ(all[0], INFINITY);
  EXPECT_EQ(all[kSize], -INFINITY);
  EXPECT_TRUE(std::isnan(all[2 * kSize]));
  EXPECT_EQ(all[3 * kSize], 2 * kDepth);
}

}  // namespace
}  // namespace rondo::testing

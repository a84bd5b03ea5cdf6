#include "client/load/histogram.h"

#include <gtest/gtest.h>

namespace rondo::load {
namespace {

TEST(Histogram, QuantilesAreNeverTooLowAndWithinHalfAPercent) {
  Histogram histogram;
  EXPECT_EQ(histogram.Quantile(0.99), 0);
  for (int micros = 1000; micros > 0; --micros) histogram.Add(micros * 1e-6);
  for (const double share : {0.5, 0.9, 0.99}) {
    EXPECT_GE(histogram.Quantile(share), share * 1e-3);
    EXPECT_LE(histogram.Quantile(share), share * 1e-3 * 1.005);
  }
  EXPECT_EQ(histogram.Quantile(1), 1000 * 1e-6);
}

TEST(Histogram, ASumHasTheValuesOfBoth) {
  Histogram low, high;
  low.Add(1);
  for (int times = 0; times < 3; ++times) high.Add(100);
  low.Add(high);
  EXPECT_EQ(low.count(), 4);
  EXPECT_NEAR(low.Quantile(0.25), 1, 0.005);
  EXPECT_EQ(low.Quantile(0.5), 100);
}

}  // namespace
}  // namespace rondo::load

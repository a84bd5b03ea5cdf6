#include "server/runtime/shares.h"

#include <gtest/gtest.h>

#include <cmath>

namespace rondo {
namespace {

TEST(Shares, EveryRunOfOneRoundHasExactlyTheShares) {
  constexpr int64_t kChoices = 7;
  for (int64_t code = 1; code < kChoices * kChoices * kChoices; ++code) {
    const Shares shares{
        {1, code % kChoices}, {2, code / kChoices % kChoices}, {7, code / kChoices / kChoices}};
    const int64_t round = shares.at(1) + shares.at(2) + shares.at(7);
    for (int64_t first = 0; first < round; ++first) {
      Shares taken{{1, 0}, {2, 0}, {7, 0}};
      for (int64_t turn = 0; turn < round; ++turn) ++taken[VersionOfTurn(shares, first + turn)];
      ASSERT_EQ(taken, shares) << "from turn " << first;
    }
  }
}

TEST(Shares, TwoVersionsAreNeverAWholeTurnFromTheirDue) {
  const Shares shares{{1, 900'001}, {2, 99'999}};
  int64_t taken = 0;
  for (int64_t turn = 1; turn <= 1'000'000; ++turn) {
    taken += VersionOfTurn(shares, turn - 1) == 2;
    ASSERT_LT(std::abs(taken * 1'000'000 - turn * 99'999), 1'000'000);
  }
}

}  // namespace
}  // namespace rondo

#include "server/runtime/lanes.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace rondo {
namespace {

class LanesTest : public ::testing::Test {
 protected:
  // It has work until that is taken from it.
  Lane& Busy(bool live, size_t size) {
    Lane& lane = lanes_.Of(nullptr, live, size);
    lane.waiting.Push(Jobs(1));
    lanes_.Wake(lane);
    return lane;
  }

  Lane* Turn(double seconds, bool ends = false) {
    Lane* lane = lanes_.Next();
    if (ends) lane->waiting = {};
    lanes_.Charge(*lane, Seconds(seconds));
    return lane;
  }

  // How many of so many equal turns it gets.
  int TurnsOf(const Lane& lane, int turns) {
    int own = 0;
    for (; turns > 0; --turns) own += int{Turn(1) == &lane};
    return own;
  }

  Lanes lanes_;
};

TEST_F(LanesTest, LiveWorkGetsHalfHoweverManyOtherLanesAreBusy) {
  for (size_t size = 0; size < 5; ++size) Busy(/*live=*/false, size);
  EXPECT_EQ(TurnsOf(Busy(/*live=*/true, 0), 100), 50);
}

TEST_F(LanesTest, LanesOfOneKindShareEvenly) {
  Busy(/*live=*/false, 4);
  Busy(/*live=*/false, 3);
  EXPECT_EQ(TurnsOf(Busy(/*live=*/false, 0), 90), 30);
}

TEST_F(LanesTest, AStreamCatchesUpForAsLongAsTheTurnThatKeptItWaiting) {
  const Lane& other = Busy(/*live=*/false, 4);
  Turn(5);
  for (int message = 0; message < 6; ++message) {
    const Lane& stream = Busy(/*live=*/true, 0);
    EXPECT_EQ(Turn(1, /*ends=*/true), &stream);
  }
  Busy(/*live=*/true, 0);
  EXPECT_EQ(Turn(1), &other);
}

TEST_F(LanesTest, ALaneSavesNoTimeUpWhileItIsIdle) {
  Busy(/*live=*/false, 4);
  for (int turn = 0; turn < 100; ++turn) Turn(1);
  EXPECT_LE(TurnsOf(Busy(/*live=*/true, 0), 20), 11);
}

TEST_F(LanesTest, ItIsIdleOnceAllHaveEnded) {
  Busy(/*live=*/true, 0);
  Turn(1, /*ends=*/true);
  EXPECT_TRUE(lanes_.idle());
  EXPECT_EQ(lanes_.Next(), nullptr);
}

TEST(LaneSizeTest, StepsWorkAndBytesEachMakeAJobLong) {
  EXPECT_EQ(Lanes::SizeOf({.steps = 1, .tokens = 1, .work = 100}, 800), 0);
  EXPECT_EQ(Lanes::SizeOf({.steps = 1, .tokens = 8, .work = 100}, 800), 1);
  EXPECT_EQ(Lanes::SizeOf({.steps = 2 * Layer::kMaxSteps}, 800), 2);
  EXPECT_EQ(Lanes::SizeOf({.bytes = 100 << 20}, 800), 3);
  EXPECT_EQ(Lanes::SizeOf({.tokens = 1 << 30, .work = int64_t{1} << 60}, 800), 4);
}

}  // namespace
}  // namespace rondo

#include "server/runtime/backlog.h"

#include <gtest/gtest.h>

namespace rondo {
namespace {

using std::chrono_literals::operator""ms;

class BacklogTest : public ::testing::Test {
 protected:
  // Returns how many of those jobs it takes.
  int Offer(int jobs, Seconds cost) {
    int taken = 0;
    for (; taken < jobs && !backlog_.Overflows(100.5ms, now_); ++taken) backlog_.Add(cost, now_);
    return taken;
  }
  void Finish(int jobs, Seconds cost) {
    for (int i = 0; i < jobs; ++i) backlog_.Remove(cost);
  }

  Backlog backlog_;
  Clock::time_point now_;
};

TEST_F(BacklogTest, ABurstPassesAndAQueueThatStandsIsCutToTheLimit) {
  EXPECT_EQ(Offer(1000, 1ms), 1000);
  now_ += 950ms;
  EXPECT_EQ(Offer(1, 1ms), 0);
  Finish(950, 1ms);
  EXPECT_EQ(Offer(1000, 1ms), 51);
  EXPECT_FALSE(backlog_.Overflows(0ms, now_));
}

TEST_F(BacklogTest, AFewJobsAreTakenHoweverLong) {
  Offer(1, 9999ms);
  now_ += 101ms;
  EXPECT_EQ(Offer(1000, 9999ms), Backlog::kAlwaysAdmitted - 1);
}

TEST_F(BacklogTest, AGapThatRefusalsMadeLetsNoBurstInButALongerOneDoes) {
  Offer(200, 1ms);
  now_ += 101ms;
  EXPECT_EQ(Offer(1, 1ms), 0);
  Finish(200, 1ms);
  now_ += 10ms;
  EXPECT_EQ(Offer(1000, 1ms), 101);
  Finish(101, 1ms);
  now_ += 101ms;
  EXPECT_EQ(Offer(1000, 1ms), 1000);
}

TEST(CostEstimate, FollowsTheLastBatches) {
  CostEstimate cost;
  EXPECT_EQ(cost.Of(10), 0ms);
  cost.Note(10, 10ms);
  EXPECT_NEAR(cost.Of(500).count(), 0.5, 1e-9);
  for (int i = 0; i < 50; ++i) cost.Note(50, 10ms);
  EXPECT_NEAR(cost.Of(500).count(), 0.1, 1e-6);
}

}  // namespace
}  // namespace rondo

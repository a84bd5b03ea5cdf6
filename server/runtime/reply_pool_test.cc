#include "server/runtime/reply_pool.h"

#include <gtest/gtest.h>

#include <future>
#include <vector>

namespace rondo {
namespace {

TEST(ReplyPoolTest, LongTasksLeaveAThreadForShortOnes) {
  ReplyPool pool(2);
  std::promise<void> short_one;
  const std::shared_future<void> short_one_ran = short_one.get_future();
  std::vector<int> order;
  for (const int number : {1, 2, 3}) {
    pool.PostLong([&, number] {
      short_one_ran.wait();
      order.push_back(number);
    });
  }
  pool.Post([&] { short_one.set_value(); });
  pool.Flush();
  EXPECT_EQ(order, std::vector({1, 2, 3}));
}

}  // namespace
}  // namespace rondo

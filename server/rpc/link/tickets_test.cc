#include "server/rpc/link/tickets.h"

#include <gtest/gtest.h>

namespace rondo {
namespace {

using namespace std::chrono_literals;

constexpr Tickets::Time kStart;

TEST(TicketsTest, ATicketIsGoodOnce) {
  Tickets tickets;
  const std::string name = tickets.Issue({"lab", "proof"}, kStart);
  EXPECT_FALSE(tickets.Redeem("other", kStart));
  EXPECT_EQ(tickets.Redeem(name, kStart + 9s).value_or(Tickets::Ticket()).caller, "lab");
  EXPECT_FALSE(tickets.Redeem(name, kStart + 9s));
}

TEST(TicketsTest, ATicketExpires) {
  Tickets tickets;
  EXPECT_FALSE(tickets.Redeem(tickets.Issue({"lab"}, kStart), kStart + 10s));
}

TEST(TicketsTest, ACallerWithVeryManyLosesOnlyItsOwn) {
  Tickets tickets;
  const std::string others = tickets.Issue({"speech"}, kStart);
  const std::string own = tickets.Issue({"lab"}, kStart);
  for (int count = 0; count < 10'000; ++count) tickets.Issue({"lab"}, kStart);
  EXPECT_TRUE(tickets.Redeem(others, kStart));
  EXPECT_FALSE(tickets.Redeem(own, kStart));
}

}  // namespace
}  // namespace rondo

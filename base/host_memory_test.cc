#include "base/host_memory.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <list>
#include <memory>
#include <string>
#include <thread>
#include <vector>

namespace rondo {
namespace {

using ::testing::HasSubstr;

constexpr int64_t kMiB = 1 << 20;

class HostMemoryTest : public ::testing::Test {
 protected:
  HostMemoryTest() {
    HostMemory::SetLimit(ResidentBytes() * 2 + 256 * kMiB);
    HostMemory::TakeShortage();
  }
  ~HostMemoryTest() override { HostMemory::SetLimit(INT64_MAX); }

  static Status Hold(std::string& text, int64_t bytes) {
    text.reserve(bytes);
    return {};
  }
};

TEST_F(HostMemoryTest, MemoryThatNothingHasTouchedCounts) {
  const int64_t room = HostMemory::Room();
  std::string first, second;
  EXPECT_TRUE(Metered([&] { return Hold(first, room * 2 / 3); }));
  EXPECT_FALSE(HostMemory::TakeShortage());
  const Status refused = Metered([&] { return Hold(second, room * 2 / 3); });
  EXPECT_THAT(refused.error_or(Error()).message, HasSubstr("--max-memory-bytes"));
  EXPECT_TRUE(HostMemory::TakeShortage());
}

TEST_F(HostMemoryTest, WhatALibraryTakesFromMallocCounts) {
  const int64_t room = HostMemory::Room();
  const std::unique_ptr<void, decltype(&std::free)> block(std::malloc(64 * kMiB), std::free);
  std::memset(block.get(), 1, 64 * kMiB);
  EXPECT_LT(HostMemory::Room(), room - 48 * kMiB);
}

TEST_F(HostMemoryTest, LargeRequestsLeaveRoomForSmallOnes) {
  const Reservation all = Reservation::Force(HostMemory::Room());
  EXPECT_FALSE(Reservation::Take(8 * kMiB));
  EXPECT_TRUE(HostMemory::HasRoom(kMiB / 2));
  const Reservation rest = Reservation::Force(HostMemory::limit() / 4);
  EXPECT_FALSE(HostMemory::HasRoom(kMiB - 1) && HostMemory::HasRoom(kMiB - 1));
}

TEST_F(HostMemoryTest, SmallReservationsOfManyThreadsShareTheLimit) {
  constexpr int64_t kBytes = 32 << 10;
  const int64_t room = HostMemory::Room();
  std::vector<Reservation> all;
  for (bool refused = false; !refused;) {
    std::jthread([&] {
      for (int count = 0; count < 50 && !refused; ++count) {
        Result<Reservation> taken = Reservation::Take(kBytes);
        refused = !taken;
        if (taken) all.push_back(*std::move(taken));
      }
    }).join();
  }
  EXPECT_GT(std::ssize(all) * kBytes, room);
  EXPECT_LT(std::ssize(all) * kBytes + ResidentBytes(), HostMemory::limit());
  all.clear();
  EXPECT_GT(HostMemory::Room(), room / 2);
}

TEST_F(HostMemoryTest, AReservationGivesItsRoomBack) {
  const int64_t most = HostMemory::Room() * 2 / 3;
  Result<Reservation> first = Reservation::Take(most);
  EXPECT_TRUE(first && !Reservation::Take(most));
  first = Reservation();
  EXPECT_TRUE(Reservation::Take(most));
}

TEST_F(HostMemoryTest, AMeterAddsUpSmallAllocationsAndTakesOffWhatIsFreed) {
  const auto fill = [](size_t kept) {
    return Metered(4 * kMiB, "--some-flag", [&] {
      std::list<std::string> texts;
      for (int count = 0; count < 20'000; ++count) {
        texts.emplace_back(1000, 'a');
        if (texts.size() > kept) texts.pop_front();
      }
      return Status();
    });
  };
  EXPECT_TRUE(fill(100));
  EXPECT_THAT(fill(20'000).error_or(Error()).message, HasSubstr("4 MiB of memory (--some-flag)"));
}

TEST_F(HostMemoryTest, ASuspendedMeterRefusesNothing) {
  std::string text;
  EXPECT_TRUE(
      Metered(0, "", [&] { return Meter::Suspended([&] { return Hold(text, 8 * kMiB); }); }));
}

}  // namespace
}  // namespace rondo

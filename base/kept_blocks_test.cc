#include "base/kept_blocks.h"

#include <gtest/gtest.h>

#include <cstdlib>

namespace rondo {
namespace {

constexpr int64_t kMiB = 1 << 20;

class Kept : public ::testing::Test {
 protected:
  void TearDown() override { KeptBlocks::FreeAll(); }

  static void Keep(int64_t bytes, int64_t most = 100 * kMiB) {
    KeptBlocks::Keep(std::malloc(bytes), most);
  }
  static bool Takes(int64_t bytes) {
    void* block = KeptBlocks::Take(bytes);
    const bool found = block != nullptr;
    std::free(block);
    return found;
  }
};

TEST_F(Kept, ABlockServesOneRequestOfAboutItsSize) {
  for (const int64_t size : {17, 8, 15}) {
    Keep(16 * kMiB);
    EXPECT_EQ(Takes(size * kMiB), size == 15);
    EXPECT_FALSE(Takes(16 * kMiB));
  }
}

TEST_F(Kept, TheOldestMakeRoom) {
  for (const int64_t size : {2, 4, 8, 16}) Keep(size * kMiB, 13 * kMiB);
  EXPECT_TRUE(Takes(4 * kMiB));
  EXPECT_TRUE(Takes(8 * kMiB));
  EXPECT_FALSE(KeptBlocks::FreeAll());
  for (int count = 0; count < 50; ++count) Keep(kMiB);
  int left = 0;
  while (Takes(kMiB)) ++left;
  EXPECT_EQ(left, 32);
}

TEST_F(Kept, ABlockThatNobodyWantsIsFreed) {
  Keep(2 * kMiB);
  KeptBlocks::FreeUnused();
  Keep(4 * kMiB);
  KeptBlocks::FreeUnused();
  EXPECT_TRUE(Takes(4 * kMiB));
  EXPECT_FALSE(KeptBlocks::FreeAll());
}

}  // namespace
}  // namespace rondo

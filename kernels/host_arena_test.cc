#include "kernels/host_arena.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace rondo {
namespace {

constexpr int64_t kBytes = 64 * HostArena::kAlignment;

TEST(HostArena, BlocksNeverOverlapAndAllTheMemoryComesBack) {
  std::vector<std::byte> memory(kBytes);
  HostArena arena(memory);
  std::vector<HostArena::Block> blocks(20);
  std::minstd_rand random(std::random_device{}());
  for (int turn = 0; turn < 10'000; ++turn) {
    const size_t index = random() % blocks.size();
    const auto mark = static_cast<std::byte>(index);
    HostArena::Block& block = blocks[index];
    if (block) {
      const int64_t bytes = block.get_deleter().bytes;
      ASSERT_EQ(std::count(block.get(), block.get() + bytes, mark), bytes);
    }
    block = arena.Take(static_cast<int64_t>(random() % 2000), kBytes);
    if (block) std::fill_n(block.get(), block.get_deleter().bytes, mark);
  }
  blocks.clear();
  EXPECT_EQ(arena.Take(kBytes, kBytes).get(), memory.data());
}

TEST(HostArena, ABlockLiesBeforeTheEndThatItIsGiven) {
  std::vector<std::byte> memory(kBytes);
  HostArena arena(memory);
  const HostArena::Block first = arena.Take(kBytes / 2, kBytes / 2);
  EXPECT_NE(first, nullptr);
  EXPECT_EQ(arena.Take(1, kBytes / 2), nullptr);
  EXPECT_NE(arena.Take(1, kBytes), nullptr);
}

}  // namespace
}  // namespace rondo

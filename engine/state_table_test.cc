#include "engine/state_table.h"

#include <gtest/gtest.h>

#include <array>

#include "kernels/cpu/backend.h"

namespace rondo::engine {
namespace {

TEST(StateTable, SequencesGoOnAfterItCouldNotGrowForOthers) {
  cpu::Backend backend({1, 1 << 20});
  StateTable table(backend, std::array{graph::Port{"h", DType::kF32, {1024}}});
  const auto step = [&](int32_t sequences) {
    StateTable::Lease lease(table);
    std::vector<int32_t> rows(sequences);
    for (int32_t slot = 0; slot < sequences; ++slot) {
      lease.First({.to = slot});
      rows[slot] = lease.Spare();
    }
    lease.Prepare();
    for (int32_t slot = 0; backend.ok() && slot < sequences; ++slot) lease.Commit(slot, rows[slot]);
    return backend.Finish();
  };
  EXPECT_TRUE(step(10));
  EXPECT_FALSE(step(1000));
  EXPECT_TRUE(step(10));
  EXPECT_TRUE(step(20));
}

}  // namespace
}  // namespace rondo::engine

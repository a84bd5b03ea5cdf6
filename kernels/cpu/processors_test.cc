#include "kernels/cpu/processors.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <fstream>
#include <string_view>
#include <thread>

#include "kernels/cpu/cgroup.h"

namespace rondo::cpu {
namespace {

// Each test has a file system of its own.
class Processors : public ::testing::Test {
 protected:
  ~Processors() override { std::filesystem::remove_all(root); }

  void Write(std::string_view path, std::string_view text) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text << "\n";
  }

  void JoinUnifiedGroup() const {
    Write("proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw");
    Write("proc/self/cgroup", "0::/pod/server");
  }

  const std::filesystem::path root =
      std::filesystem::path(::testing::TempDir()) /
      ::testing::UnitTest::GetInstance()->current_test_info()->name();
};

TEST_F(Processors, WithoutALimitThereIsNoQuota) {
  EXPECT_EQ(CgroupQuota(root), std::nullopt);
  JoinUnifiedGroup();
  Write("sys/fs/cgroup/pod/server/cpu.max", "max 100000");
  EXPECT_EQ(CgroupQuota(root), std::nullopt);
}

TEST_F(Processors, TheTightestQuotaUpTheHierarchyCounts) {
  JoinUnifiedGroup();
  Write("sys/fs/cgroup/pod/server/cpu.max", "400000 100000");
  EXPECT_EQ(CgroupQuota(root), 4);
  Write("sys/fs/cgroup/pod/cpu.max", "125000 50000");
  EXPECT_EQ(CgroupQuota(root), 2.5);
}

TEST_F(Processors, AContainerOfVersionOneSeesItsGroupAsTheTop) {
  Write("proc/self/mountinfo",
        "31 23 0:27 /box /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
        "32 23 0:28 /box /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct");
  Write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/box");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(CgroupQuota(root), std::nullopt);
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000");
  EXPECT_EQ(CgroupQuota(root), 2);
}

TEST_F(Processors, TheTightestMemoryLimitCountsUnderEitherVersion) {
  JoinUnifiedGroup();
  Write("sys/fs/cgroup/pod/server/memory.max", "max");
  EXPECT_EQ(CgroupMemory(root), std::nullopt);
  Write("sys/fs/cgroup/pod/memory.max", "2147483648");
  EXPECT_EQ(CgroupMemory(root), 2147483648.0);
  Write("proc/self/mountinfo", "32 23 0:28 /box /sys/fs/cgroup/memory rw - cgroup none rw,memory");
  Write("proc/self/cgroup", "4:memory:/box");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1048576");
  EXPECT_EQ(CgroupMemory(root), 1048576);
}

TEST_F(Processors, ThreadsAreTheWholeProcessorsInTheQuotaButOneAtLeast) {
  const int unlimited = AvailableThreads(root);
  JoinUnifiedGroup();
  for (const auto& [quota, threads] :
       {std::pair("10 100", 1), {"190 100", 1}, {"200 100", 2}, {"1000000 100", 10000}}) {
    Write("sys/fs/cgroup/pod/cpu.max", quota);
    EXPECT_EQ(AvailableThreads(root), std::min(threads, unlimited)) << quota;
  }
}

TEST_F(Processors, ThreadsFollowTheAffinityMask) {
  std::jthread([&] {
    cpu_set_t mask;
    ASSERT_EQ(sched_getaffinity(0, sizeof(mask), &mask), 0);
    EXPECT_EQ(AvailableThreads(root), CPU_COUNT(&mask));
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof(mask), &mask), 0);
    EXPECT_EQ(AvailableThreads(root), 1);
  }).join();
}

}  // namespace
}  // namespace rondo::cpu

// How many threads can compute at once.
#pragma once

#include <filesystem>

namespace rondo::cpu {

// The processors in this thread's affinity mask, or where they are fewer, the whole ones in the
// cgroup's quota. One at least. `root` stands for the root of the file system.
int AvailableThreads(const std::filesystem::path& root = "/");

}  // namespace rondo::cpu

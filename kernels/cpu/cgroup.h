// The limits that a container puts on this process.
#pragma once

#include <filesystem>
#include <optional>

namespace rondo::cpu {

// Each is the tightest of this process's cgroup and those above it, under either version of
// cgroups. `root` stands for the root of the file system.

// In processors.
std::optional<double> CgroupQuota(const std::filesystem::path& root = "/");
// In bytes.
std::optional<double> CgroupMemory(const std::filesystem::path& root = "/");

}  // namespace rondo::cpu

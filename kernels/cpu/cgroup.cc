#include "kernels/cpu/cgroup.h"

#include <fstream>
#include <sstream>
#include <string>

namespace rondo::cpu {
namespace {

namespace fs = std::filesystem;

bool Lists(const std::string& list, const std::string& controller) {
  return ("," + list + ",").contains("," + controller + ",");
}

// This process's cgroup in version 2's hierarchy, or in version 1's that has the controller.
fs::path OwnGroup(const fs::path& root, bool unified, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string id, controllers, group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, group)) {
    if (unified ? id == "0" : Lists(controllers, controller)) return group;
  }
  return {};
}

// No limit is "max" in version 2, and -1 in version 1.
std::optional<double> QuotaOf(const fs::path& folder, bool unified) {
  double quota = 0;
  double period = 0;
  if (unified) {
    std::ifstream(folder / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

// No limit is "max" in version 2, and more than any host has in version 1.
std::optional<double> MemoryOf(const fs::path& folder, bool unified) {
  double bytes = 0;
  std::ifstream(folder / (unified ? "memory.max" : "memory.limit_in_bytes")) >> bytes;
  return bytes > 0 ? std::optional(bytes) : std::nullopt;
}

std::optional<double> Tightest(const fs::path& root, const std::string& controller,
                               std::optional<double> (*read)(const fs::path&, bool unified)) {
  std::optional<double> tightest;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream fields(line);
    std::string skipped, top, mount_point, type, options;
    fields >> skipped >> skipped >> skipped >> top >> mount_point;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    const bool unified = type == "cgroup2";
    if (!unified && !(type == "cgroup" && Lists(options, controller))) continue;
    // A container's mount shows only the part of the hierarchy below `top`.
    const fs::path group = OwnGroup(root, unified, controller).lexically_relative(top);
    if (group.empty() || *group.begin() == "..") continue;
    fs::path folder = root / fs::path(mount_point).relative_path();
    for (const fs::path& name : "." / group) {
      const std::optional<double> limit = read(folder /= name, unified);
      if (limit && (!tightest || *limit < *tightest)) tightest = limit;
    }
  }
  return tightest;
}

}  // namespace

std::optional<double> CgroupQuota(const fs::path& root) { return Tightest(root, "cpu", QuotaOf); }

std::optional<double> CgroupMemory(const fs::path& root) {
  return Tightest(root, "memory", MemoryOf);
}

}  // namespace rondo::cpu

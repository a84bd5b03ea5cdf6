// Looks into folders that others may be changing.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>

#include "base/result.h"

namespace rondo {

using Paths = std::set<std::filesystem::path>;

// Without hidden entries, such as Kubernetes' "..data".
Result<Paths> List(const std::filesystem::path& folder);
// The same, and empty for what is no folder.
Paths EntriesOf(const std::filesystem::path& path);

// A dangling link is there too, and reading it gives the error.
bool IsThere(const std::filesystem::path& path);
bool IsFolder(const std::filesystem::path& path);

// Zero where there is no file, whose reading gives the error.
int64_t FileSize(const std::filesystem::path& path);

}  // namespace rondo

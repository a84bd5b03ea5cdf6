// Loads the versions in the folder of models.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"
#include "server/loader/discovery.h"
#include "server/loader/load_limits.h"
#include "server/model/model.h"

namespace rondo {

// What one version is loaded from.
struct VersionFiles {
  std::filesystem::path weights;
  std::filesystem::path config;    // It need not exist.
  std::optional<DType> precision;  // In place of the config's.
  std::filesystem::path folder;    // The model's, whose config.pbtxt counts. Empty for none.

  auto operator<=>(const VersionFiles&) const = default;
};

// The name and the version are left to the caller.
Result<Model> LoadVersion(const VersionFiles& files, const LoadLimits& limits);
// The same under the config that a snapshot carries, which is checked as a file's is.
Result<Model> LoadUnderConfig(const std::filesystem::path& weights, std::string_view config,
                              const LoadLimits& limits);

// Under its name and number, with its own config or else the model's.
Result<Model> LoadModel(const ModelFiles& files, int64_t version, const LoadLimits& limits);

// The config's "versions": each number with its share. Empty where it has none.
Result<std::map<int64_t, int64_t>> ReadShares(const ModelFiles& files);
// The config that a version is built with, which has no "versions". This and the next fail where a
// version's own config has those.
Result<std::string> ReadConfigOfVersion(const ModelFiles& files, int64_t version);
// Differs whenever LoadModel may give another result. A change of "versions" leaves it as it is.
Result<std::string> StampOfVersion(const ModelFiles& files, int64_t version);

}  // namespace rondo

// Loads the versions in the folder of models.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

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

Error RefusalOf(int64_t version, const Error& cause);

// The newest version that the policy allows and that loads, within the limits. Adds to `refused`
// the reason for each newer one.
Result<Model> LoadModel(const ModelFiles& files, const LoadLimits& limits,
                        std::vector<Error>& refused);

}  // namespace rondo

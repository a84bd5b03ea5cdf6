// The files of one model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "server/loader/triton_config.h"

namespace rondo {

struct ModelFiles {
  // The number of the weights that are passed over. A snapshot's word is never taken for a number,
  // since those label the metrics.
  static constexpr int64_t kNoVersion = 0;

  // A version's own, or else the model's.
  const std::filesystem::path& ConfigOf(int64_t version) const {
    return own_configs.contains(version) ? own_configs.at(version) : config;
  }

  std::string name;  // Fit for a log line and a metric's label.
  // Whatever the policy says. A version whose folder leaves its file open has that folder.
  std::map<int64_t, std::filesystem::path, std::greater<>> versions;
  std::filesystem::path config;                          // It need not exist.
  std::map<int64_t, std::filesystem::path> own_configs;  // Of the versions that have one.
  std::filesystem::path folder;  // Of its versions. It need not exist either.
  VersionPolicy policy;
  bool stands_in = false;  // Whether its only version is served for those that the policy pins.
  // Weights that are of no version now, though sequences may have begun on them.
  std::vector<std::filesystem::path> passed_over;
  std::string refusal;             // Where it cannot be served, whatever its weights hold.
  std::vector<std::string> notes;  // Of files that are out of place.
  bool is_pipeline = false;        // Then it has no versions.
  std::vector<std::string> members;
};

}  // namespace rondo

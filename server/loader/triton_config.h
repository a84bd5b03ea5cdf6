// Triton's config.pbtxt, as far as it says which files to serve.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "base/result.h"
#include "server/loader/triton/file_names.h"

namespace rondo {

// The server has the highest `count` versions that the policy allows, and that load.
struct VersionPolicy {
  bool Allows(int64_t version) const { return specific.empty() || specific.contains(version); }

  int64_t count = 1;
  std::set<int64_t> specific;
};

struct TritonConfig {
  VersionPolicy policy;
  std::string file_name;  // In each version's folder. Empty where it names none.
};

// Passes over the other fields, and over any fault in a file that says nothing of versions.
Result<TritonConfig> ParseTritonConfig(std::string_view text);

}  // namespace rondo

// A model's config as text.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/dtype.h"
#include "base/result.h"
#include "rondo/v1/config.pb.h"

namespace rondo {

// An empty one where there is no file.
Result<std::string> ReadConfig(const std::filesystem::path& path);

// JSON with comments. Refuses a key that it does not know, by name.
Result<v1::ModelConfig> ParseConfig(std::string_view text);

Result<DType> PrecisionOf(const v1::ModelConfig& config);

// On one line.
std::string ConfigText(const v1::ModelConfig& config);

// Protobuf's binary form, which is the same on every replica.
std::string ConfigBytes(const v1::ModelConfig& config);

}  // namespace rondo

// A model's config as text.
#pragma once

#include <string>
#include <string_view>

#include "base/dtype.h"
#include "base/result.h"
#include "rondo/v1/config.pb.h"

namespace rondo {

// Refuses a key that it does not know, by name.
Result<v1::ModelConfig> ParseConfig(std::string_view json);

Result<DType> PrecisionOf(const v1::ModelConfig& config);

// On one line.
std::string ConfigText(const v1::ModelConfig& config);

}  // namespace rondo

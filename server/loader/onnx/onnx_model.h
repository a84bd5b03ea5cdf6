// Builds a model from an ONNX file and its config: a native one where that can be, else a graph
// model.
#pragma once

#include <filesystem>
#include <string_view>

#include "base/result.h"
#include "server/loader/load_limits.h"
#include "server/model/model.h"

namespace rondo {

// Its external data lie in `folder`. The name and the version are left to the caller.
Result<Model> BuildOnnxModel(std::string_view bytes, const std::filesystem::path& folder,
                             std::string_view json, const LoadLimits& limits);

}  // namespace rondo

// The folder of models.
//
//   NAME.safetensors, with an optional NAME.json
//   NAME/VERSION/model.safetensors, with an optional NAME/config.json
//   or the first as version 1, beside later versions that share its config
//
// .onnx may stand in place of .safetensors.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/result.h"
#include "server/loader/load_limits.h"
#include "server/model/model.h"

namespace rondo {

struct ModelFiles {
  std::string name;  // Fit for a log line and a metric's label.
  std::map<int64_t, std::filesystem::path, std::greater<>> versions;
  std::filesystem::path config;    // It need not exist.
  std::string refusal;             // Where the names alone show that it cannot be served.
  std::vector<std::string> notes;  // Of weights that are out of place.
};

// By name. Hidden and stray files are passed over.
Result<std::vector<ModelFiles>> FindModels(const std::filesystem::path& folder);

// An empty one where there is no file.
Result<std::string> ReadConfig(const std::filesystem::path& path);

// Differs whenever a file has been added, removed, replaced or written to, through any links.
std::string StampOf(const ModelFiles& files);

// The newest version that loads, within the limits. Adds to `refused` the reason for each newer
// one.
Result<Model> LoadModel(const ModelFiles& files, const LoadLimits& limits,
                        std::vector<std::string>& refused);

}  // namespace rondo

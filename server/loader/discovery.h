// Finds the models in a folder.
//
//   NAME.safetensors, with an optional NAME.json
//   NAME/VERSION/model.safetensors, with an optional NAME/config.json
//   or the first as version 1, beside later versions that share its config
//   either config alone, or Triton's of an ensemble, for a pipeline
//
// .onnx may stand in place of .safetensors, and NAME/config.pbtxt may choose among the versions.
// NAME/VERSION/config.json takes the place of the model's config for that version.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "server/loader/model_files.h"

namespace rondo {

// By name, and then the pipelines, each after its members. Hidden files, and those that look like
// neither weights nor a config, are passed over.
Result<std::vector<ModelFiles>> FindModels(const std::filesystem::path& folder);

// Where one model's weights are, without a look at other models or for stray configs.
Result<ModelFiles> FindModel(const std::filesystem::path& folder, std::string_view name);

// Differs whenever a file has been added, removed, replaced or written to, through any links.
std::string StampOf(const ModelFiles& files);
// The same for one version's weights, and for Triton's config.
std::string StampOf(const ModelFiles& files, int64_t version);

}  // namespace rondo

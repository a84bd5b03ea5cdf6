// A file of weights under what its config.pbtxt says.
//
// Release 0.1.0 served VERSION/model.onnx, and read no config.pbtxt. Such a file is still served
// and listed as it is, and Triton's states make a second model beside it.
#pragma once

#include <filesystem>
#include <functional>

#include "base/result.h"
#include "rondo/v1/config.pb.h"
#include "server/model/model.h"

namespace rondo {

struct TritonFolder {
  std::filesystem::path path;  // The model's. It need have no config.pbtxt, and may be empty.
  bool has_json = false;       // Whether the version has a config of Rondo's own.
};

// It is given no config that has Triton's settings.
using BuildUnder = std::function<Result<Model>(const v1::ModelConfig&)>;

// Adds to `config` what the model has taken from the config.pbtxt. Where that cannot be followed,
// the model is refused, unless it has a config.json or is such a file: then it gets a note.
Result<Model> BuildWithTriton(const std::filesystem::path& weights, const TritonFolder& folder,
                              v1::ModelConfig& config, const BuildUnder& build);

}  // namespace rondo

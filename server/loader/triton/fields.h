// Reads a config.pbtxt, and sorts its fields: those that Rondo lacks, and those that tune Triton.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/result.h"
#include "triton/config.pb.h"

namespace rondo {

// Of the model with that folder. Refuses, by name, a field that is unknown, or that would change a
// result and that Rondo lacks.
Result<triton::ModelConfig> ReadTritonModel(const std::filesystem::path& folder);

// One that names the fields which only tune Triton, or none.
std::vector<std::string> NotesOnTuning(const triton::ModelConfig& config);

}  // namespace rondo

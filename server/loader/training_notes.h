// Reads what rondo.save has recorded in a file's metadata about training.
#pragma once

#include "base/result.h"
#include "files/safetensors.h"
#include "server/model/model.h"

namespace rondo {

// Sets the model's `training` and `module`.
Status ReadTrainingNotes(const Metadata& metadata, Model& model);

}  // namespace rondo

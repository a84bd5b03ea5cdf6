// Finds the pipelines in the folder of models, and the names of their members.
#pragma once

#include <vector>

#include "server/loader/folders.h"
#include "server/loader/model_files.h"

namespace rondo {

// Appends NAME.json and NAME/config.json where those have a "pipeline", and else NAME/config.pbtxt,
// where no model has that name. Only the last have a `folder`. Each comes after its members, or is
// refused for a cycle. `paths` are the folder's entries.
void AddPipelines(const Paths& paths, std::vector<ModelFiles>& models);

}  // namespace rondo

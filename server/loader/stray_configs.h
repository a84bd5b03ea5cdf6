// Files that look like a model's config, and are not where the server reads it.
#pragma once

#include <filesystem>
#include <span>

#include "server/loader/folders.h"
#include "server/loader/model_files.h"

namespace rondo {

// Refuses each model that has one, since without it the model may load and compute something else.
// `paths` are the entries of `folder`.
//
// A file counts by its name alone where that says "config" and no more, as NAME.yaml and
// NAME/1/model.json do. One such as NAME.final.json may as well be a vocabulary, so it counts only
// where it holds a config, and the model has none.
void RefuseStrayConfigs(const std::filesystem::path& folder, const Paths& paths,
                        std::span<ModelFiles> models);

}  // namespace rondo

// Loads a pipeline from its config's file, or from a snapshot's config.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "server/loader/load_limits.h"
#include "server/loader/model_files.h"
#include "server/loader/pipeline/pipeline_model.h"

namespace rondo {

Result<Model> LoadPipeline(const ModelFiles& files, const FindMember& find);

// Where the members of a pipeline that resumes are looked for.
struct MemberSources {
  // Null where that version is not in memory.
  std::function<std::shared_ptr<const Model>(const v1::MemberVersion&)> loaded;
  std::filesystem::path folder;
  LoadLimits limits;
};

bool IsConfigOfPipeline(std::string_view snapshots_config);

// With the very members that a snapshot's config lists. The name is left to the caller.
Result<Model> LoadPipelineOfSnapshot(std::string_view config, const MemberSources& sources);

}  // namespace rondo

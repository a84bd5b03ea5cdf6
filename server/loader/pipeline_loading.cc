#include "server/loader/pipeline_loading.h"

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "base/host_memory.h"
#include "server/loader/config.h"
#include "server/loader/discovery.h"
#include "server/loader/repository.h"
#include "server/loader/triton/ensemble.h"
#include "server/loader/triton/fields.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostMembers = 64;  // That one snapshot has the server look for.

Result<Model> FindInFolder(const v1::MemberVersion& wanted, const MemberSources& sources) {
  RONDO_ASSIGN(const ModelFiles files, FindModel(sources.folder, wanted.model()));
  std::vector<std::pair<int64_t, fs::path>> candidates(files.versions.begin(),
                                                       files.versions.end());
  candidates.reserve(candidates.size() + files.passed_over.size());
  for (const fs::path& path : files.passed_over)
    candidates.emplace_back(ModelFiles::kNoVersion, path);
  std::ranges::stable_partition(candidates,
                                [&](const auto& at) { return at.first == wanted.version(); });
  Error error{Code::kNotFound, Format("the folder no longer has its version {}", wanted.version())};
  for (const auto& [number, weights] : candidates) {
    Result<Model> model = LoadUnderConfig(weights, wanted.config(), sources.limits);
    if (model) model->version = number;
    if (model && model->identity.hash == wanted.hash()) return model;
    if (!model && model.error().code == Code::kResourceExhausted) error = model.error();
  }
  return std::unexpected(error);
}

// `left` counts the members that may still be looked for.
Result<Model> Rebuild(std::string_view bytes, const MemberSources& sources, int64_t& left) {
  v1::ModelConfig config;
  if (!config.ParseFromString(bytes)) return Invalid("the snapshot's config does not parse");
  const auto members = std::exchange(*config.mutable_members(), {});
  const auto find = [&](const std::string& name,
                        std::string_view /*number*/) -> Result<std::shared_ptr<const Model>> {
    const auto wanted = std::ranges::find(members, name, &v1::MemberVersion::model);
    if (wanted == members.end()) return Invalid("the snapshot does not list it");
    if (std::shared_ptr<const Model> loaded = sources.loaded(*wanted)) return loaded;
    if (--left < 0) return Invalid("the snapshot needs more than {} others", kMostMembers);
    RONDO_ASSIGN(Model model, IsConfigOfPipeline(wanted->config())
                                  ? Rebuild(wanted->config(), sources, left)
                                  : FindInFolder(*wanted, sources));
    model.name = name;
    return std::make_shared<const Model>(std::move(model));
  };
  RONDO_ASSIGN(Model model, Metered([&] { return BuildPipeline(config, find); }));
  model.config = bytes;
  model.has_callers_config = true;
  return model;
}

}  // namespace

Result<Model> LoadPipeline(const ModelFiles& files, const FindMember& find) {
  if (!files.refusal.empty()) return Invalid("{}", files.refusal);
  RONDO_ASSIGN(v1::ModelConfig config, ReadConfig(files.config).and_then(ParseConfig));
  std::vector<std::string> notes;
  if (!files.folder.empty()) {
    RONDO_ASSIGN(const triton::ModelConfig ensemble, ReadTritonModel(files.folder));
    RONDO_ASSIGN(const v1::ModelConfig stages, PipelineOfEnsemble(ensemble));
    config.MergeFrom(stages);
    notes = NotesOnTuning(ensemble);
  }
  RONDO_ASSIGN(Model model, Metered([&] { return BuildPipeline(config, find); }));
  model.name = files.name;
  model.notes = std::move(notes);
  return model;
}

bool IsConfigOfPipeline(std::string_view snapshots_config) {
  v1::ModelConfig config;
  return config.ParseFromString(snapshots_config) && !config.pipeline().empty();
}

Result<Model> LoadPipelineOfSnapshot(std::string_view config, const MemberSources& sources) {
  int64_t left = kMostMembers;
  return Rebuild(config, sources, left);
}

}  // namespace rondo

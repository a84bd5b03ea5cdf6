#include "server/loader/pipeline_files.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "base/host_memory.h"
#include "base/text.h"
#include "files/file.h"
#include "server/loader/config.h"
#include "server/loader/discovery.h"
#include "server/loader/repository.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostConfigBytes = 1 << 16;  // Each poll reads it.
constexpr int64_t kMostMembers = 64;           // That one snapshot has the server look for.

// One with a slip, or in UTF-16, counts too, so that its refusal is listed. Other tools' files, in
// which "pipeline" is a word or a list of words, do not.
bool MentionsPipeline(const fs::path& path) {
  if (std::error_code error; !fs::is_regular_file(path, error) || FileSize(path) > kMostConfigBytes)
    return false;
  std::string text = ReadFile(path).value_or("");
  std::erase_if(text, [](char letter) { return letter == '\0' || absl::ascii_isspace(letter); });
  std::ranges::replace(text, '\'', '"');
  const bool has_stages = text.contains(R"("pipeline":[)") && !text.contains(R"("pipeline":[")");
  const bool has_rate = text.contains(R"("sampleRate":)");
  return has_stages ||
         (has_rate && (text.contains(R"({"model":)") || text.contains(R"({"stft":)")));
}

using Unplaced = std::map<std::string, ModelFiles>;

// Moves a pipeline to `models`, after those within it. `path` has those that it is within.
void Place(const std::string& name, Unplaced& unplaced, std::vector<std::string>& path,
           std::vector<ModelFiles>& models) {
  const auto found = unplaced.find(name);
  if (found == unplaced.end()) return;
  if (const auto first = std::ranges::find(path, name); first != path.end()) {
    const std::ranges::subrange cycle(first, path.end());
    for (const std::string& own : cycle) {
      unplaced.at(own).refusal =
          Format("pipelines contain each other in a cycle: {} -> {}",
                 Join(cycle | std::views::transform(Quoted), " -> "), Quoted(name));
    }
    return;
  }
  path.push_back(name);
  for (const std::string& member : found->second.members) Place(member, unplaced, path, models);
  path.pop_back();
  models.push_back(std::move(unplaced.extract(found).mapped()));
}

// `left` counts the members that may still be looked for.
Result<Model> Rebuild(std::string_view bytes, const MemberSources& sources, int64_t& left);

Result<Model> FindInFolder(const v1::MemberVersion& wanted, const MemberSources& sources) {
  RONDO_ASSIGN(const ModelFiles files, FindModel(sources.folder, wanted.model()));
  std::vector<fs::path> candidates =
      files.versions | std::views::values | std::ranges::to<std::vector>();
  std::ranges::copy(files.passed_over, std::back_inserter(candidates));
  if (const auto own = files.versions.find(wanted.version()); own != files.versions.end())
    std::iter_swap(candidates.begin(), std::ranges::find(candidates, own->second));
  Error error{Code::kNotFound, Format("the folder no longer has its version {}", wanted.version())};
  for (const fs::path& weights : candidates) {
    Result<Model> model = LoadUnderConfig(weights, wanted.config(), sources.limits);
    if (model && model->identity.hash == wanted.hash()) return model;
    if (!model && model.error().code == Code::kResourceExhausted) error = model.error();
  }
  return std::unexpected(error);
}

Result<Model> Rebuild(std::string_view bytes, const MemberSources& sources, int64_t& left) {
  v1::ModelConfig config;
  if (!config.ParseFromString(bytes)) return Invalid("the snapshot's config does not parse");
  const auto members = std::exchange(*config.mutable_members(), {});
  const auto find = [&](const std::string& name) -> Result<std::shared_ptr<const Model>> {
    const auto wanted = std::ranges::find(members, name, &v1::MemberVersion::model);
    if (wanted == members.end()) return Invalid("the snapshot does not list it");
    if (std::shared_ptr<const Model> loaded = sources.loaded(*wanted)) return loaded;
    if (--left < 0) return Invalid("the snapshot needs more than {} others", kMostMembers);
    RONDO_ASSIGN(Model model, IsConfigOfPipeline(wanted->config())
                                  ? Rebuild(wanted->config(), sources, left)
                                  : FindInFolder(*wanted, sources));
    model.name = name;
    model.version = wanted->version();
    return std::make_shared<const Model>(std::move(model));
  };
  RONDO_ASSIGN(Model model, Metered([&] { return BuildPipeline(config, find); }));
  model.config = bytes;
  model.has_callers_config = true;
  return model;
}

}  // namespace

void AddPipelines(const Paths& paths, std::vector<ModelFiles>& models) {
  Unplaced unplaced;
  for (const fs::path& path : paths) {
    const bool flat = absl::EndsWithIgnoreCase(path.native(), ".json") && !IsFolder(path);
    ModelFiles files{.name = flat ? path.stem() : path.filename(),
                     .config = flat ? path : path / "config.json",
                     .is_pipeline = true};
    if (std::ranges::contains(models, files.name, &ModelFiles::name) ||
        !MentionsPipeline(files.config))
      continue;
    files.members = ReadConfig(files.config)
                        .and_then(ParseConfig)
                        .transform(MemberNames)
                        .value_or(std::vector<std::string>());
    if (const auto [at, added] = unplaced.try_emplace(files.name, files); !added)
      at->second.refusal = "two configs have this name; keep one";
  }
  std::vector<std::string> path;
  while (!unplaced.empty()) Place(std::string(unplaced.begin()->first), unplaced, path, models);
}

Result<Model> LoadPipeline(const ModelFiles& files, const FindMember& find) {
  if (!files.refusal.empty()) return Invalid("{}", files.refusal);
  RONDO_ASSIGN(const v1::ModelConfig config, ReadConfig(files.config).and_then(ParseConfig));
  RONDO_ASSIGN(Model model, Metered([&] { return BuildPipeline(config, find); }));
  model.name = files.name;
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

#include "server/loader/pipeline_files.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>

#include "base/format.h"
#include "base/text.h"
#include "files/file.h"
#include "server/loader/config.h"
#include "server/loader/pipeline/pipeline_model.h"
#include "server/loader/triton/ensemble.h"
#include "server/loader/triton/fields.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostConfigBytes = 1 << 16;  // Each poll reads it.

// One with a slip, or in UTF-16, counts too, so that its refusal is listed. Other tools' files, in
// which "pipeline" is a word or a list of words, do not.
bool MentionsPipeline(std::string text) {
  std::erase_if(text, [](char letter) { return letter == '\0' || absl::ascii_isspace(letter); });
  std::ranges::replace(text, '\'', '"');
  const bool has_stages = text.contains(R"("pipeline":[)") && !text.contains(R"("pipeline":[")");
  const bool has_rate = text.contains(R"("sampleRate":)");
  return has_stages ||
         (has_rate && (text.contains(R"({"model":)") || text.contains(R"({"stft":)")));
}

// Absent where its config is no pipeline's.
std::optional<ModelFiles> AsPipeline(ModelFiles files) {
  std::error_code error;
  if (!fs::is_regular_file(files.config, error) || FileSize(files.config) > kMostConfigBytes)
    return std::nullopt;
  const std::string text = ReadFile(files.config).value_or("");
  if (!MentionsPipeline(text)) return std::nullopt;
  if (const auto config = ParseConfig(text)) files.members = MemberNames(*config);
  return files;
}

// A folder of Triton's with no weights is an ensemble, or else is listed as refused.
std::optional<ModelFiles> AsEnsemble(ModelFiles files, const fs::path& folder) {
  if (!IsThere(folder / kTritonConfigName)) return std::nullopt;
  files.folder = folder;
  if (const auto config = ReadTritonModel(folder).and_then(PipelineOfEnsemble)) {
    files.members = MemberNames(*config);
  } else {
    files.refusal = config.error().message;
  }
  return files;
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

}  // namespace

void AddPipelines(const Paths& paths, std::vector<ModelFiles>& models) {
  Unplaced unplaced;
  for (const fs::path& path : paths) {
    const bool flat = absl::EndsWithIgnoreCase(path.native(), ".json") && !IsFolder(path);
    const ModelFiles named{.name = flat ? path.stem() : path.filename(),
                           .config = flat ? path : path / "config.json",
                           .is_pipeline = true};
    if (std::ranges::contains(models, named.name, &ModelFiles::name)) continue;
    const std::optional files = AsPipeline(named).or_else([&] { return AsEnsemble(named, path); });
    if (!files) continue;
    if (unplaced.try_emplace(files->name, *files).second) continue;
    // NAME/ comes before NAME.json, which wins over Triton's config.
    ModelFiles& earlier = unplaced.at(files->name);
    if (earlier.folder.empty()) {
      earlier.refusal = "two configs have this name; keep one";
    } else {
      earlier = *files;
    }
  }
  std::vector<std::string> path;
  while (!unplaced.empty()) Place(std::string(unplaced.begin()->first), unplaced, path, models);
}

}  // namespace rondo

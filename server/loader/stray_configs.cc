#include "server/loader/stray_configs.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>
#include <map>
#include <ranges>

#include "base/format.h"
#include "base/text.h"
#include "server/loader/config.h"
#include "server/loader/pipeline/pipeline_model.h"
#include "server/loader/weights_files.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSeparators = "._- ";
constexpr auto kTritonEndings = std::to_array<std::string_view>({"pbtxt", "txtpb", "textproto"});
constexpr auto kEndings = std::to_array<std::string_view>(
    {"json", "jsonc", "json5", "hjson", "yaml", "yml", "toml", "ini", "cfg", "conf", "config"});
// They say no more of a file than that it is a config.
constexpr auto kPlainWords = std::to_array<std::string_view>(
    {"configuration", "model", "rondo", "safetensors", "onnx", "txt"});

std::string LowerName(const fs::path& path) {
  return absl::AsciiStrToLower(path.filename().native());
}

// `rest` is a file's name in lower case, without its model's.
bool SaysConfig(std::string_view rest) {
  bool has_ending = false;
  for (const std::string_view word :
       absl::StrSplit(rest, absl::ByAnyChar(kSeparators), absl::SkipEmpty())) {
    const bool ending =
        std::ranges::contains(kEndings, word) || std::ranges::contains(kTritonEndings, word);
    if (!ending && !std::ranges::contains(kPlainWords, word)) return false;
    has_ending |= ending;
  }
  return has_ending;
}

bool HoldsConfig(const fs::path& path) {
  constexpr int64_t kMaxBytes = 1 << 16;  // Each poll reads it.
  const std::string name = LowerName(path);
  const bool backup = name.contains(".json") && !name.ends_with(".json") && !name.ends_with(".txt");
  if (const int64_t bytes = FileSize(path); backup || bytes == 0 || bytes > kMaxBytes) return false;
  const Result<v1::ModelConfig> config = ReadConfig(path).and_then(ParseConfig);
  // A pipeline's keys are no model's, and are common in notes beside one.
  return config && config->ByteSizeLong() > 0 && !HasKeysOfPipeline(*config);
}

class StrayConfigs {
 public:
  StrayConfigs(const fs::path& folder, std::span<ModelFiles> models)
      : folder_(folder), models_(models) {
    for (ModelFiles& files : models) {
      by_name_.emplace(absl::AsciiStrToLower(files.name), &files);
      in_place_.insert({files.config, TritonConfigOf(files)});
      for (const auto& [version, config] : files.own_configs) in_place_.insert(config);
    }
  }

  // For a file in the folder of models, whose name says whose it is.
  void CheckFlat(const fs::path& path) {
    if (!MayBeStray(path)) return;
    const std::string name = LowerName(path);
    bool owned = CheckNamed(path, name);
    if (const size_t cut = name.find_first_of(kSeparators);
        !owned && cut != std::string::npos && SaysConfig(name.substr(0, cut))) {
      owned = CheckNamed(path, name.substr(cut + 1));  // As in config.NAME.json.
    }
    if (owned || !HoldsConfig(path)) return;
    for (ModelFiles& files : models_) {
      if (SaysConfig(name)) {
        Check(path, "", files);
      } else if (files.notes.empty() && !IsThere(files.config)) {
        files.notes.push_back(
            Format("{} is no model's config; if it is this one's, rename it to {}",
                   JsonString(path.native()), JsonString(files.config.native())));
      }
    }
  }

  void CheckOwnFolders(ModelFiles& files) const {
    const fs::path own = folder_ / files.name;
    CheckFolder(own, "", files);
    for (const fs::path& weights : files.versions | std::views::values) {
      const std::string stem = absl::AsciiStrToLower(weights.stem().native());
      for (fs::path at = weights.parent_path(); at.native().size() > own.native().size();
           at = at.parent_path()) {
        CheckFolder(at, stem, files);
      }
    }
  }

 private:
  fs::path TritonConfigOf(const ModelFiles& files) const {
    return folder_ / files.name / kTritonConfigName;
  }

  bool MayBeStray(const fs::path& path) const {
    return !in_place_.contains(path) && !WeightsFile::Of(path) && !IsFolder(path);
  }

  // Returns whether the file is of the model with the longest name that `name` begins with.
  bool CheckNamed(const fs::path& path, std::string_view name) {
    for (size_t cut = name.find_last_of(kSeparators); cut != std::string::npos && cut > 0;
         cut = name.find_last_of(kSeparators, cut - 1)) {
      const auto [first, last] = by_name_.equal_range(name.substr(0, cut));
      // NAME_large.json is of another model, whose weights may be on their way.
      const bool other = (name[cut] == '_' || name[cut] == '-') && !SaysConfig(name.substr(cut));
      if (first == last || other) continue;
      for (auto at = first; at != last; ++at) Check(path, name.substr(cut), *at->second);
      return true;
    }
    return false;
  }

  void CheckFolder(const fs::path& folder, std::string_view stem, ModelFiles& files) const {
    const std::string model = absl::AsciiStrToLower(files.name);
    for (const fs::path& path : EntriesOf(folder)) {
      if (!MayBeStray(path)) continue;
      const std::string name = LowerName(path);
      Check(path, name, files);
      for (const std::string_view own : {std::string_view(model), stem}) {
        if (!own.empty() && name.starts_with(own) && SaysConfig(name.substr(own.size())))
          Refuse(path, files);
      }
    }
  }

  void Check(const fs::path& path, std::string_view rest, ModelFiles& files) const {
    if (SaysConfig(rest) || (!IsThere(files.config) && HoldsConfig(path))) Refuse(path, files);
  }

  void Refuse(const fs::path& path, ModelFiles& files) const {
    if (!files.refusal.empty()) return;
    const bool triton = std::ranges::any_of(
        kTritonEndings, [&](std::string_view ending) { return LowerName(path).contains(ending); });
    files.refusal = Format(
        "{} is out of place; {} is {}: move what the file says there, or take it out of the folder",
        JsonString(path.native()), triton ? "Triton's config" : "the model's config, in JSON,",
        JsonString((triton ? TritonConfigOf(files) : files.config).native()));
  }

  const fs::path& folder_;
  std::span<ModelFiles> models_;
  std::multimap<std::string, ModelFiles*, std::less<>> by_name_;  // In lower case.
  Paths in_place_;
};

}  // namespace

void RefuseStrayConfigs(const fs::path& folder, const Paths& paths, std::span<ModelFiles> models) {
  StrayConfigs strays(folder, models);
  for (const fs::path& path : paths) strays.CheckFlat(path);
  for (ModelFiles& files : models) strays.CheckOwnFolders(files);
}

}  // namespace rondo

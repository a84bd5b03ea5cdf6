#include "server/loader/discovery.h"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "server/loader/config.h"
#include "server/loader/folders.h"
#include "server/loader/pipeline_files.h"
#include "server/loader/stray_configs.h"
#include "server/loader/weights_files.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

// The weights directly in the folder of models, by each name that a model there may have.
using FlatFiles = std::map<std::string, std::vector<WeightsFile>, std::less<>>;

FlatFiles FindFlatFiles(Paths paths) {
  FlatFiles flat;
  std::erase_if(paths, [&](const fs::path& path) {
    return IsFolder(path) && flat.try_emplace(path.filename().native()).second;
  });
  for (const WeightsFile& file : WeightsAmong(paths)) flat[file.stem].push_back(file);
  return flat;
}

std::optional<int64_t> VersionNumber(std::string_view name) {
  int64_t version = -1;
  if (std::from_chars(name.begin(), name.end(), version).ptr != name.end() || version < 0)
    return std::nullopt;
  return version;
}

bool HasLeadingZero(std::string_view name) { return name.size() > 1 && name.starts_with('0'); }

// Of the weights in a version's folder, which are one at least: a true model.onnx, which 0.1.0
// served, or else the file that Triton's config names, or else the one called "model", or else the
// only one. It is the folder where there is none.
fs::path ChooseWeights(std::vector<WeightsFile> found, const std::string& file_name) {
  fs::path folder = found.front().path.parent_path();
  if (found.front().servable()) std::erase_if(found, std::not_fn(&WeightsFile::servable));
  if (const fs::path usual = folder / "model.onnx";
      !file_name.empty() && !IsThere(folder / "model.safetensors") && BeginsAsOnnx(usual)) {
    return usual;
  }
  const std::optional named = WeightsFile::Of(file_name);
  auto chosen = std::ranges::find(found, folder / file_name, &WeightsFile::path);
  for (const std::string& stem : {named ? named->stem : "model", std::string("model")}) {
    if (chosen == found.end()) chosen = std::ranges::find(found, stem, &WeightsFile::stem);
  }
  if (chosen == found.end()) {
    const bool alone =
        std::ranges::count(found, found.front().stem, &WeightsFile::stem) == std::ssize(found);
    if (found.front().servable() && !(alone && file_name.empty())) return folder;
    chosen = found.begin();
  }
  // Triton keeps an ONNX file with its external data in a folder of the file's name.
  std::vector inner = WeightsAmong(chosen->servable() ? EntriesOf(chosen->path) : Paths());
  return inner.empty() ? chosen->path : ChooseWeights(std::move(inner), "");
}

// Reads the folder that has a model's name.
class VersionFinder {
 public:
  VersionFinder(const fs::path& folder, ModelFiles& files)
      : folder_(folder), entries_(EntriesOf(folder)), files_(files) {}

  void Find(bool has_flat_version) {
    ReadTritonConfig();
    for (const fs::path& path : entries_) {
      if (path.filename() != kInitialStateFolder) AddFolder(path);
    }
    // Triton passes over numbers with leading zeros. TensorFlow Serving's folders have only such.
    const bool has_plain = has_flat_version || !files_.versions.empty();
    for (const auto& [path, weights] : padded_) {
      const int64_t version = VersionNumber(path.filename().native()).value_or(0);
      if (has_plain || files_.versions.contains(version)) {
        PassOver(path, Format("a version's number has no leading zeros; rename it to {}", version));
      } else {
        AddVersion(version, path, weights);
      }
    }
    // With one version, there is no choice to get wrong.
    if (files_.versions.size() + has_flat_version == 1 && !files_.refusal.empty())
      files_.notes.push_back(std::exchange(files_.refusal, {}));
    for (const WeightsFile& file : WeightsAmong(entries_)) {
      if (IsFolder(file.path)) continue;
      if (file.servable()) files_.passed_over.push_back(file.path);
      if (file.servable() || (files_.versions.empty() && !has_flat_version)) {
        PassOver(file.path, Format("move it into a version's folder, such as {}",
                                   JsonString((folder_ / "1").native())));
      }
    }
  }

 private:
  void ReadTritonConfig() {
    const fs::path path = folder_ / kTritonConfigName;
    if (!entries_.contains(path)) return;
    if (Result<TritonConfig> config = ReadConfig(path).and_then(ParseTritonConfig)) {
      files_.policy = std::move(config->policy);
      file_name_ = std::move(config->file_name);
    } else {
      files_.refusal = Format("{}: {}", JsonString(path.native()), config.error().message);
    }
  }

  void AddFolder(const fs::path& path) {
    const std::vector<WeightsFile> found = WeightsAmong(EntriesOf(path));
    if (found.empty()) return;
    for (const WeightsFile& file : found) {
      if (file.servable()) files_.passed_over.push_back(file.path);
    }
    const std::string name = path.filename();
    if (const std::optional version = VersionNumber(name); !version) {
      PassOver(path, "a version's folder is named by its number, as in 1/model.safetensors");
    } else if (HasLeadingZero(name)) {
      padded_[path] = ChooseWeights(found, file_name_);
    } else {
      AddVersion(*version, path, ChooseWeights(found, file_name_));
    }
  }

  void AddVersion(int64_t version, const fs::path& folder, const fs::path& weights) {
    files_.versions[version] = weights;
    if (IsThere(folder / "config.json")) files_.own_configs[version] = folder / "config.json";
  }

  void PassOver(const fs::path& path, std::string_view reason) {
    files_.notes.push_back(
        Format("{} is passed over: {}", Quoted(path.filename().native()), reason));
  }

  const fs::path& folder_;
  const Paths entries_;
  ModelFiles& files_;
  std::string file_name_;
  std::map<fs::path, fs::path> padded_;  // Folders such as 003, and their weights.
};

// Release 0.1.0 served such a folder whatever its policy, and there is no choice to get wrong.
bool HasOneUsualVersion(const ModelFiles& files) {
  if (files.versions.size() != 1 || !files.passed_over.empty()) return false;
  const fs::path& weights = files.versions.begin()->second;
  return weights.stem() == "model" || weights.parent_path() == files.folder.parent_path();
}

void CheckPinnedVersions(ModelFiles& files) {
  const std::set<int64_t>& pinned = files.policy.specific;
  std::vector<std::string> missing;
  for (const int64_t version : pinned) {
    if (!files.versions.contains(version)) missing.push_back(std::to_string(version));
  }
  if (missing.empty()) return;
  const Result<v1::ModelConfig> config = ReadConfig(files.config).and_then(ParseConfig);
  if (config && !config->versions().empty()) return;  // Those decide.
  std::string text =
      Format("{} asks for version {}, which the folder lacks; add it, or change that",
             kTritonConfigName, Abridged(missing));
  if (missing.size() < pinned.size()) {
    files.notes.push_back(std::move(text));
  } else if (HasOneUsualVersion(files)) {
    files.notes.push_back(Format("{}. Until then its only version is served", text));
    files.stands_in = true;
  } else {
    files.refusal = std::move(text);
  }
}

// Absent where nothing of that name looks like weights.
std::optional<ModelFiles> Gather(const fs::path& folder, const std::vector<WeightsFile>& flat) {
  ModelFiles files{.name = folder.filename(), .config = folder / "config.json", .folder = folder};
  const bool servable = !flat.empty() && flat.front().servable();
  VersionFinder(folder, files).Find(servable);
  if (!flat.empty() && (servable || files.versions.empty())) {
    files.config = folder.native() + ".json";
    if (files.versions.empty() || files.versions.rbegin()->first > 1) {
      files.versions[1] = flat.front().path;
    } else {
      files.refusal = "both a file and a folder of versions have this name; keep one";
    }
  }
  if (files.versions.empty()) {
    if (files.notes.empty()) return std::nullopt;
    files.refusal = Join(files.notes, "; ");
  }
  for (const WeightsFile& file : flat) {
    if (file.servable()) files.passed_over.push_back(file.path);
  }
  const Paths taken = files.versions | std::views::values | std::ranges::to<Paths>();
  std::erase_if(files.passed_over, [&](const fs::path& path) { return taken.contains(path); });
  if (files.refusal.empty()) CheckPinnedVersions(files);
  return files;
}

std::string StampOfFile(const fs::path& path) {
  struct stat file{};
  stat(path.c_str(), &file);  // A missing file leaves zeros.
  return Format("\n{} {} {} {} {}.{} {}.{}", path.native(), file.st_dev, file.st_ino, file.st_size,
                file.st_mtim.tv_sec, file.st_mtim.tv_nsec, file.st_ctim.tv_sec,
                file.st_ctim.tv_nsec);
}

std::string StampOfTritonFiles(const ModelFiles& files) {
  if (files.folder.empty()) return "";
  std::string stamp = StampOfFile(files.folder / kTritonConfigName);
  for (const fs::path& path : EntriesOf(files.folder / kInitialStateFolder))
    stamp += StampOfFile(path);
  return stamp;
}

}  // namespace

Result<std::vector<ModelFiles>> FindModels(const fs::path& folder) {
  RONDO_ASSIGN(const Paths paths, List(folder));
  std::vector<ModelFiles> models;
  for (const auto& [name, flat] : FindFlatFiles(paths)) {
    if (std::optional files = Gather(folder / name, flat)) models.push_back(*std::move(files));
  }
  AddPipelines(paths, models);
  RefuseStrayConfigs(folder, paths, models);
  for (ModelFiles& files : models) {
    if (const std::string quoted = Quoted(files.name); quoted != '"' + files.name + '"') {
      files.name = quoted;
      files.refusal =
          "a model's name is short UTF-8 without quotes, backslashes or control characters";
    }
  }
  return models;
}

Result<ModelFiles> FindModel(const fs::path& folder, std::string_view name) {
  RONDO_ASSIGN(Paths paths, List(folder));
  std::erase_if(paths,
                [&](const fs::path& at) { return !at.filename().native().starts_with(name); });
  const FlatFiles flat = FindFlatFiles(std::move(paths));
  if (const auto found = flat.find(name); found != flat.end()) {
    if (std::optional files = Gather(folder / name, found->second)) return *std::move(files);
  }
  return Fail(Code::kNotFound, "model {} is gone from the folder", Quoted(name));
}

std::string StampOf(const ModelFiles& files) {
  std::string stamp = Format("{}{} {}", files.refusal, Join(files.notes), files.policy.count);
  for (const int64_t version : files.policy.specific) stamp += Format(" {}", version);
  stamp += StampOfFile(files.config) + StampOfTritonFiles(files);
  for (const fs::path& path : files.passed_over) stamp += StampOfFile(path);
  for (const auto& [version, path] : files.own_configs) stamp += StampOfFile(path);
  for (const auto& [version, weights] : files.versions) stamp += StampOf(files, version);
  return stamp;
}

std::string StampOf(const ModelFiles& files, int64_t version) {
  const fs::path& weights = files.versions.at(version);
  std::string stamp = StampOfFile(weights) + StampOfTritonFiles(files);
  const std::optional file = WeightsFile::Of(weights);
  if (!file || file->format != WeightsFormat::kOnnx) return stamp;
  // Its external data: all that is in a version's folder, or that begins with the model's name.
  const bool flat = file->stem == files.name && weights.parent_path() == files.config.parent_path();
  for (const fs::path& path : EntriesOf(weights.parent_path())) {
    if (path != files.config && (!flat || path.filename().native().starts_with(files.name + ".")))
      stamp += StampOfFile(path);
  }
  return stamp;
}

}  // namespace rondo

#include "server/loader/repository.h"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <new>
#include <optional>
#include <set>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "files/file.h"
#include "files/safetensors.h"
#include "server/loader/native_model.h"
#include "server/loader/onnx/onnx_model.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

// Sorted, without hidden entries such as Kubernetes' "..data".
Result<std::set<fs::path>> List(const fs::path& folder) {
  std::set<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != fs::end(at); at.increment(error)) {
    if (!at->path().filename().string().starts_with('.')) paths.insert(at->path());
  }
  if (error) {
    return Fail(Code::kNotFound, "cannot read the folder {}: {}", JsonString(folder.string()),
                error.message());
  }
  return paths;
}

// A dangling link is there too, and reading it gives the error.
bool IsThere(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

// Zero where there is no file, whose reading gives the error.
int64_t FileSize(const fs::path& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  return error ? 0 : static_cast<int64_t>(size);
}

bool IsServable(const fs::path& path) {
  return path.extension() == ".safetensors" || path.extension() == ".onnx";
}

// The file of weights with that path before its ending. One that can be served comes first.
std::optional<fs::path> FindWeights(const fs::path& stem) {
  for (const char* ending : {".safetensors", ".onnx", ".pt", ".pth"}) {
    if (fs::path path = stem.native() + ending; IsThere(path)) return path;
  }
  return std::nullopt;
}

void FindVersions(const fs::path& folder, ModelFiles& files) {
  for (const fs::path& path : List(folder).value_or(std::set<fs::path>())) {
    const std::string name = path.filename();
    int64_t version = -1;
    const char* end = name.data() + name.size();
    const std::optional weights = FindWeights(path / "model");
    if (std::from_chars(name.data(), end, version).ptr == end && version >= 0 && weights) {
      files.versions[version] = *weights;
    } else if (IsServable(path) ||
               std::ranges::any_of(List(path).value_or(std::set<fs::path>()), IsServable)) {
      files.notes.push_back(Format(
          "{} is passed over: a version is a number, as in 1/model.safetensors", Quoted(name)));
    }
  }
  if (files.versions.empty()) files.refusal = Join(files.notes, "; ");
}

// Without the config that was meant for it, a model may load and compute something else.
void RefuseStrayConfig(const fs::path& folder, ModelFiles& files) {
  std::vector<fs::path> places = {folder.native() + ".json", folder / "config.json",
                                  folder / "model.json", folder / (files.name + ".json")};
  for (const auto& [version, weights] : files.versions) {
    places.emplace_back(weights.native() + ".json");
    if (const fs::path own = weights.parent_path(); own.parent_path() == folder) {
      places.insert(places.end(), {own / "model.json", own / "config.json"});
    }
  }
  std::erase(places, files.config);
  if (const auto found = std::ranges::find_if(places, IsThere); found != places.end()) {
    files.refusal = Format("{} is out of place; the config of every version is {}",
                           JsonString(found->string()), JsonString(files.config.string()));
  }
}

Result<Model> LoadVersion(const fs::path& weights, const fs::path& config,
                          const LoadLimits& limits) try {
  std::error_code error;
  if (fs::is_other(weights, error) || fs::is_other(config, error)) {
    return Invalid("its weights or its config are a pipe or a device, not a file");
  }
  if (!IsServable(weights)) {
    // safetensors refuses tensors that share memory, as tied weights do.
    return Invalid(
        "a pickle can run code, so it is never loaded; convert it with "
        "safetensors.torch.save_file({{name: tensor.contiguous().clone() for name, tensor in "
        "torch.load({}, \"cpu\").items()}}, {})",
        JsonString(weights.string()),
        JsonString(fs::path(weights).replace_extension(".safetensors").string()));
  }
  if (const int64_t bytes = FileSize(weights); bytes > limits.file_bytes) {
    return Fail(Code::kResourceExhausted, "{} has {} bytes; the limit is {} (--max-model-bytes)",
                JsonString(weights.string()), bytes, limits.file_bytes);
  }
  RONDO_ASSIGN(const std::string json, ReadConfig(config));
  if (weights.extension() == ".onnx") {
    RONDO_ASSIGN(const std::string bytes, ReadFile(weights));
    return BuildOnnxModel(bytes, weights.parent_path(), json, limits);
  }
  RONDO_ASSIGN(NamedTensors tensors, ReadSafetensors(weights));
  return BuildModel(std::move(tensors), json);
} catch (const std::bad_alloc&) {
  return Fail(Code::kResourceExhausted, "{} does not fit in memory", JsonString(weights.string()));
} catch (const std::exception& error) {
  return Invalid("{} cannot be read: {}", JsonString(weights.string()), Quoted(error.what()));
}

}  // namespace

Result<std::string> ReadConfig(const fs::path& path) {
  constexpr int64_t kMaxBytes = 1 << 20;
  if (const int64_t bytes = FileSize(path); bytes > kMaxBytes) {
    return Invalid("the config has {} bytes; the limit is {}", bytes, kMaxBytes);
  }
  return IsThere(path) ? ReadFile(path) : "{}";
}

Result<std::vector<ModelFiles>> FindModels(const fs::path& folder) {
  RONDO_ASSIGN(const std::set<fs::path> paths, List(folder));
  std::set<std::string> names;
  for (const fs::path& path : paths) {
    std::error_code error;
    names.insert(fs::is_directory(path, error) ? path.filename() : path.stem());
  }
  std::vector<ModelFiles> models;
  for (const std::string& name : names) {
    ModelFiles files{name};
    FindVersions(folder / name, files);
    const std::optional flat = FindWeights(folder / name);
    if (flat && files.versions.empty()) {
      files = {name, {{1, *flat}}, folder / (name + ".json")};
    } else if (!flat || !IsServable(*flat)) {
      files.config = folder / name / "config.json";
    } else if (files.versions.rbegin()->first > 1) {
      files.versions[1] = *flat;
      files.config = folder / (name + ".json");
    } else {
      files.refusal = "both a file and a folder of versions have this name; keep one";
    }
    if (files.versions.empty() && files.refusal.empty()) continue;
    if (files.refusal.empty()) RefuseStrayConfig(folder / name, files);
    if (const std::string quoted = Quoted(name); quoted != '"' + name + '"') {
      files.name = quoted;
      files.refusal =
          "a model's name is short UTF-8 without quotes, backslashes or control characters";
    }
    models.push_back(std::move(files));
  }
  return models;
}

std::string StampOf(const ModelFiles& files) {
  std::string stamp = files.refusal + Join(files.notes);
  const auto add = [&](const fs::path& path) {
    struct stat file{};
    stat(path.c_str(), &file);  // A missing file leaves zeros.
    stamp += Format("\n{} {} {} {} {}.{} {}.{}", path.native(), file.st_dev, file.st_ino,
                    file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec, file.st_ctim.tv_sec,
                    file.st_ctim.tv_nsec);
  };
  add(files.config);
  for (const auto& [version, weights] : files.versions) {
    add(weights);
    if (weights.extension() != ".onnx") continue;
    // Its external data: all that is in a version's folder, or that begins with the model's name.
    const bool flat =
        weights.stem() == files.name && weights.parent_path() == files.config.parent_path();
    for (const fs::path& path : List(weights.parent_path()).value_or(std::set<fs::path>())) {
      if (!flat || path.filename().native().starts_with(files.name + ".")) add(path);
    }
  }
  return stamp;
}

Result<Model> LoadModel(const ModelFiles& files, const LoadLimits& limits,
                        std::vector<std::string>& refused) {
  if (!files.refusal.empty()) return Invalid("{}", files.refusal);
  std::optional<Error> newest_error;
  for (const auto& [version, weights] : files.versions) {
    Result<Model> model = LoadVersion(weights, files.config, limits);
    if (model) {
      model->name = files.name;
      model->version = version;
      return model;
    }
    refused.push_back(Format("version {} is refused: {}", version, model.error().message));
    if (!newest_error) newest_error = model.error();
  }
  return std::unexpected(newest_error.value_or(Error{Code::kNotFound, "it has no version"}));
}

}  // namespace rondo

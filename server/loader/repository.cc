#include "server/loader/repository.h"

#include <algorithm>
#include <functional>
#include <new>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "base/host_memory.h"
#include "base/text.h"
#include "files/file.h"
#include "files/safetensors.h"
#include "server/loader/config.h"
#include "server/loader/folders.h"
#include "server/loader/native_model.h"
#include "server/loader/onnx/onnx_model.h"
#include "server/loader/pipeline/pipeline_model.h"
#include "server/loader/triton/triton_model.h"
#include "server/loader/weights_files.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

Result<WeightsFormat> CheckWeights(const fs::path& weights, const LoadLimits& limits) {
  if (std::error_code error; fs::is_other(weights, error))
    return Invalid("{} is a pipe or a device, not a file", JsonString(weights.string()));
  const std::optional file = WeightsFile::Of(weights);
  if (!file) {
    const auto name = [](const WeightsFile& at) { return Quoted(at.path.filename().native()); };
    const std::vector<WeightsFile> found = WeightsAmong(EntriesOf(weights));
    return Invalid(
        "{} holds {}; rename the one to serve to model.safetensors or model.onnx, or name it as "
        "default_model_filename in {}",
        JsonString(weights.string()), Abridged(found | std::views::transform(name)),
        kTritonConfigName);
  }
  if (const std::optional fault = DiagnoseWeights(*file)) return Invalid("{}", *fault);
  if (const int64_t bytes = FileSize(weights); bytes > limits.file_bytes) {
    return Fail(Code::kResourceExhausted, "{} has {} bytes; the limit is {} (--max-model-bytes)",
                JsonString(weights.string()), bytes, limits.file_bytes);
  }
  return file->format;
}

// What a config says of how a version is built.
struct Settings {
  v1::ModelConfig config;  // Without "versions".
  bool lists_versions = false;
  bool is_given = false;  // A file that only chooses versions gives none.
};

Result<Settings> ReadSettings(const fs::path& path) {
  RONDO_ASSIGN(v1::ModelConfig config, ReadConfig(path).and_then(ParseConfig));
  const bool lists_versions = !config.versions().empty();
  config.clear_versions();
  const bool is_given = lists_versions ? config.ByteSizeLong() > 0 : IsThere(path);
  return Settings{std::move(config), lists_versions, is_given};
}

Result<Settings> SettingsOfVersion(const ModelFiles& files, int64_t version) {
  RONDO_ASSIGN(Settings settings, ReadSettings(files.ConfigOf(version)));
  if (!settings.lists_versions || !files.own_configs.contains(version)) return settings;
  return Invalid(R"(its own config has "versions"; move that to {})",
                 JsonString(files.config.native()));
}

Result<Model> Build(const fs::path& weights, WeightsFormat format, std::string_view json,
                    const LoadLimits& limits) {
  if (format == WeightsFormat::kOnnx) {
    RONDO_ASSIGN(const std::string bytes, ReadFile(weights));
    return BuildOnnxModel(bytes, weights.parent_path(), json, limits);
  }
  Metadata metadata;
  RONDO_ASSIGN(NamedTensors tensors, ReadSafetensors(weights, &metadata));
  return BuildModel(std::move(tensors), json, metadata);
}

Result<Model> Load(const fs::path& weights, const std::function<Result<Settings>()>& read_settings,
                   const LoadLimits& limits, const fs::path& folder = {}) try {
  const Meter meter;
  RONDO_ASSIGN(const WeightsFormat format, CheckWeights(weights, limits));
  RONDO_ASSIGN(Settings settings, read_settings());
  v1::ModelConfig& config = settings.config;
  if (HasKeysOfPipeline(config)) {
    return Invalid(
        R"("pipeline", "sampleRate", "inputs" and "outputs" are for a config with no weights beside it; give the pipeline a name of its own)");
  }
  const auto build = [&](const auto& own) {
    return Build(weights, format, ConfigText(own), limits);
  };
  RONDO_ASSIGN(Model model, BuildWithTriton(weights, {folder, settings.is_given}, config, build));
  model.config = ConfigBytes(config);
  return model;
} catch (const std::bad_alloc&) {
  return Fail(Code::kResourceExhausted,
              "{} does not fit in the memory that is free (--max-memory-bytes); retry later",
              JsonString(weights.string()));
} catch (const std::exception& error) {
  return Invalid("{} cannot be read: {}", JsonString(weights.string()), Quoted(error.what()));
}

}  // namespace

Result<Model> LoadVersion(const VersionFiles& files, const LoadLimits& limits) {
  const auto read_settings = [&] {
    Result<Settings> settings = ReadSettings(files.config);
    if (settings && files.precision) settings->config.set_precision(Name(*files.precision));
    return settings;
  };
  return Load(files.weights, read_settings, limits, files.folder);
}

Result<Model> LoadUnderConfig(const fs::path& weights, std::string_view config,
                              const LoadLimits& limits) {
  const auto read_settings = [&]() -> Result<Settings> {
    v1::ModelConfig parsed;
    if (!parsed.ParseFromString(config)) return Invalid("the snapshot's config does not parse");
    parsed.clear_versions();
    // By way of its text, as a file's goes.
    RONDO_ASSIGN(v1::ModelConfig checked, ParseConfig(ConfigText(parsed)));
    return Settings{std::move(checked)};
  };
  RONDO_ASSIGN(Model model, Load(weights, read_settings, limits));
  model.config = config;  // A later release may write the same one in other bytes.
  model.has_callers_config = true;
  return model;
}

Result<Model> LoadModel(const ModelFiles& files, int64_t version, const LoadLimits& limits) {
  const VersionFiles own{files.versions.at(version), files.ConfigOf(version), {}, files.folder};
  RONDO_ASSIGN(Model model, LoadVersion(own, limits));
  model.name = files.name;
  model.version = version;
  return model;
}

Result<std::map<int64_t, int64_t>> ReadShares(const ModelFiles& files) {
  constexpr int64_t kLargestShare = 1'000'000;
  RONDO_ASSIGN(const v1::ModelConfig config, ReadConfig(files.config).and_then(ParseConfig));
  std::map<int64_t, int64_t> shares(config.versions().begin(), config.versions().end());
  if (shares.empty()) return shares;
  const int64_t largest = std::ranges::max(shares | std::views::values);
  if (largest == 0) return Invalid(R"(every share in "versions" is 0; give one version a share)");
  if (largest <= kLargestShare) return shares;
  return Invalid(R"("versions" has a share of {}; the limit is {})", largest, kLargestShare);
}

Result<std::string> ReadConfigOfVersion(const ModelFiles& files, int64_t version) {
  RONDO_ASSIGN(const Settings settings, SettingsOfVersion(files, version));
  return ConfigText(settings.config);
}

Result<std::string> StampOfVersion(const ModelFiles& files, int64_t version) {
  RONDO_ASSIGN(const Settings settings, SettingsOfVersion(files, version));
  const bool overrides_triton = settings.is_given && IsThere(files.folder / kTritonConfigName);
  return Format("{} {}{}", overrides_triton, ConfigBytes(settings.config), StampOf(files, version));
}

}  // namespace rondo

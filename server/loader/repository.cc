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

Result<std::string> ConfigOf(const VersionFiles& files) {
  RONDO_ASSIGN(std::string json, ReadConfig(files.config));
  if (!files.precision) return json;
  RONDO_ASSIGN(v1::ModelConfig config, ParseConfig(json));
  config.set_precision(Name(*files.precision));
  return ConfigText(config);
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

// A config that only chooses versions says nothing of how they are built.
bool HasSettings(const fs::path& path) {
  v1::ModelConfig config = ReadConfig(path).and_then(ParseConfig).value_or(v1::ModelConfig());
  if (config.versions().empty()) return IsThere(path);
  config.clear_versions();
  return config.ByteSizeLong() > 0;
}

Result<Model> Load(const fs::path& weights, const std::function<Result<std::string>()>& read_config,
                   const LoadLimits& limits, const TritonFolder& triton = {}) try {
  const Meter meter;
  RONDO_ASSIGN(const WeightsFormat format, CheckWeights(weights, limits));
  RONDO_ASSIGN(const std::string json, read_config());
  RONDO_ASSIGN(v1::ModelConfig config, ParseConfig(json));
  config.clear_versions();
  if (HasKeysOfPipeline(config)) {
    return Invalid(
        R"("pipeline", "sampleRate", "inputs" and "outputs" are for a config with no weights beside it; give the pipeline a name of its own)");
  }
  const auto build = [&](const auto& own) {
    return Build(weights, format, ConfigText(own), limits);
  };
  RONDO_ASSIGN(Model model, BuildWithTriton(weights, triton, config, build));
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
  return Load(files.weights, [&] { return ConfigOf(files); }, limits,
              {files.folder, HasSettings(files.config)});
}

Result<Model> LoadUnderConfig(const fs::path& weights, std::string_view config,
                              const LoadLimits& limits) {
  const auto read_config = [&]() -> Result<std::string> {
    v1::ModelConfig parsed;
    if (!parsed.ParseFromString(config)) return Invalid("the snapshot's config does not parse");
    return ConfigText(parsed);
  };
  RONDO_ASSIGN(Model model, Load(weights, read_config, limits));
  model.config = config;  // A later release may write the same one in other bytes.
  model.has_callers_config = true;
  return model;
}

Result<Model> LoadModel(const ModelFiles& files, int64_t version, const LoadLimits& limits) {
  const auto read_config = [&] { return ReadConfigOfVersion(files, version); };
  RONDO_ASSIGN(Model model, Load(files.versions.at(version), read_config, limits,
                                 {files.folder, HasSettings(files.ConfigOf(version))}));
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
  RONDO_ASSIGN(v1::ModelConfig config, ReadConfig(files.ConfigOf(version)).and_then(ParseConfig));
  if (!config.versions().empty() && files.own_configs.contains(version)) {
    return Invalid(R"(its own config has "versions"; move that to {})",
                   JsonString(files.config.native()));
  }
  config.clear_versions();
  return ConfigText(config);
}

Result<std::string> StampOfVersion(const ModelFiles& files, int64_t version) {
  RONDO_ASSIGN(const std::string config, ReadConfigOfVersion(files, version));
  RONDO_ASSIGN(const v1::ModelConfig parsed, ParseConfig(config));
  const bool overrides_triton =
      IsThere(files.folder / kTritonConfigName) && HasSettings(files.ConfigOf(version));
  return Format("{} {}{}", overrides_triton, ConfigBytes(parsed), StampOf(files, version));
}

}  // namespace rondo

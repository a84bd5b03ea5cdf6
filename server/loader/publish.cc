#include "server/loader/publish.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "files/file.h"
#include "files/safetensors.h"
#include "server/loader/config.h"
#include "server/loader/model_hash.h"
#include "server/loader/native_model.h"
#include "server/loader/repository.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

// The newest file with the trained weights in it, so that what the config ignores is still there.
Result<NamedTensors> Merge(const ModelFiles& files, BareStack trained,
                           const NamedTensors& weights) {
  Result<NamedTensors> tensors = Fail(
      Code::kFailedPrecondition,
      "model {} has no safetensors file, so it takes no trained version; fetch the weights instead",
      Quoted(files.name));
  for (const auto& [version, path] : files.versions) {
    if (!tensors && path.extension() == ".safetensors") tensors = ReadSafetensors(path);
  }
  RONDO_TRY(tensors);
  for (const auto& [name, tensor] : weights) (*tensors)[name] = tensor;
  RONDO_ASSIGN(const std::string config, ReadConfig(files.config));
  const Result<Model> loaded = BuildModel(*tensors, config);
  trained.SetParameters(weights);
  if (loaded) trained.spec.precision = loaded->precision;
  if (loaded && loaded->identity.hash == HashOf(trained)) return tensors;
  return Fail(Code::kFailedPrecondition, "the files of model {} now describe other layers",
              Quoted(files.name));
}

// Renaming onto a folder that is not empty fails, so no two writers take one number.
Result<int64_t> Install(const fs::path& partial, const NamedTensors& tensors, int64_t version) {
  const fs::path folder = partial.parent_path();
  std::error_code error;
  fs::create_directories(partial, error);
  if (!error) {
    RONDO_TRY(WriteSafetensors(partial / "model.safetensors", tensors));
    do {
      fs::rename(partial, folder / std::to_string(++version), error);
    } while (error == std::errc::directory_not_empty || error == std::errc::file_exists ||
             error == std::errc::not_a_directory);
  }
  if (error) {
    return Fail(Code::kFailedPrecondition, "cannot write to {}: {}", JsonString(folder.native()),
                error.message());
  }
  SyncFolder(folder);
  return version;
}

}  // namespace

Result<int64_t> PublishVersion(const fs::path& folder, const Model& model,
                               const NamedTensors& weights) {
  RONDO_ASSIGN(const std::vector<ModelFiles> all, FindModels(folder));
  const auto files = std::ranges::find(all, model.name, &ModelFiles::name);
  if (files == all.end() || !files->refusal.empty()) {
    return Fail(Code::kFailedPrecondition, "model {} is gone from the folder, or refused",
                Quoted(model.name));
  }
  RONDO_ASSIGN(const NamedTensors tensors, Merge(*files, model.stack(), weights));
  const fs::path partial = PartialPath(folder / model.name / "version");
  Result<int64_t> version = Install(partial, tensors, files->versions.begin()->first);
  std::error_code ignored;
  fs::remove_all(partial, ignored);
  return version;
}

}  // namespace rondo

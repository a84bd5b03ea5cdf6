#include "server/loader/publish.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <optional>
#include <utility>

#include "base/text.h"
#include "files/file.h"
#include "files/safetensors.h"
#include "server/loader/config.h"
#include "server/loader/discovery.h"
#include "server/loader/model_hash.h"
#include "server/loader/native_model.h"
#include "server/loader/weights_files.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPublisherKey = "rondo.publisher";

std::unexpected<Error> CannotWrite(const fs::path& path, const std::error_code& error) {
  return Fail(Code::kFailedPrecondition, "cannot write to {}: {}", JsonString(path.native()),
              error.message());
}

// The file with a model's last published number. While one is open, other publishers wait.
class LastVersionFile {
 public:
  explicit LastVersionFile(const fs::path& folder)
      : path_(folder / ".last-version"),
        descriptor_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    // Where a file system has no locks, renaming still keeps two writers from one number.
    if (descriptor_ >= 0) flock(descriptor_, LOCK_EX);
  }
  LastVersionFile(const LastVersionFile&) = delete;
  LastVersionFile& operator=(const LastVersionFile&) = delete;
  ~LastVersionFile() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int64_t Read() const {
    std::array<char, 32> text{};
    const ssize_t size = std::max<ssize_t>(pread(descriptor_, text.data(), text.size(), 0), 0);
    int64_t version = 0;
    std::from_chars(text.data(), text.data() + size, version);
    return version;
  }

  // Numbers only grow, so each covers the last.
  Status Write(int64_t version) const {
    const std::string text = Format("{}\n", version);
    if (pwrite(descriptor_, text.data(), text.size(), 0) == std::ssize(text) &&
        fsync(descriptor_) == 0) {
      return {};
    }
    return CannotWrite(path_, {descriptor_ < 0 ? EACCES : errno, std::generic_category()});
  }

 private:
  fs::path path_;
  int descriptor_;
};

struct VersionFile {
  int64_t version = 0;
  NamedTensors tensors;
  Metadata metadata;
};

Result<ModelFiles> FilesOf(const fs::path& folder, const Model& model) {
  RONDO_ASSIGN(std::vector<ModelFiles> all, FindModels(folder));
  const auto files = std::ranges::find(all, model.name, &ModelFiles::name);
  if (files != all.end() && files->refusal.empty()) return std::move(*files);
  return Fail(Code::kFailedPrecondition, "model {} is gone from the folder, or refused",
              Quoted(model.name));
}

Result<VersionFile> ReadNewest(const ModelFiles& files) {
  Result<NamedTensors> tensors = Fail(
      Code::kFailedPrecondition,
      "model {} has no safetensors file, so it takes no trained version; fetch the weights instead",
      Quoted(files.name));
  for (const auto& [version, path] : files.versions) {
    const std::optional file = WeightsFile::Of(path);
    if (!file || file->format != WeightsFormat::kSafetensors) continue;
    Metadata metadata;
    tensors = ReadSafetensors(path, &metadata);
    if (tensors) return VersionFile{version, *std::move(tensors), std::move(metadata)};
  }
  return std::unexpected(tensors.error());
}

// Whatever precision the config has had.
bool HasHash(const VersionFile& file, const std::string& config, const std::string& hash) {
  const Result<Model> model = BuildModel(file.tensors, config, file.metadata);
  if (!model) return false;
  if (model->identity.hash == hash) return true;
  BareStack stack = model->stack();
  return std::ranges::any_of(std::array{DType::kF32, DType::kF16, DType::kBF16}, [&](DType type) {
    stack.spec.precision = type;
    return HashOf(stack) == hash;
  });
}

// That the newest version is the trainer's own, or the one that it began with, or older than that.
Status CheckNotSuperseded(const ModelFiles& files, const VersionFile& file,
                          const std::string& config, const TrainerOrigin& origin) {
  const int64_t newest = files.versions.begin()->first;
  if (newest < origin.version) return {};
  if (newest == file.version) {
    const auto publisher = file.metadata.find(kPublisherKey);
    if (publisher != file.metadata.end() &&
        std::ranges::contains(origin.trainers, publisher->second))
      return {};
  }
  if (newest == origin.version && (newest != file.version || HasHash(file, config, origin.hash)))
    return {};
  return Fail(Code::kFailedPrecondition,
              "the trainer began with version {} of model {}, and someone else has {} version "
              "{}; begin a trainer from that, or publish over it with force",
              origin.version, Quoted(files.name), newest == origin.version ? "replaced" : "added",
              newest);
}

// The newest file with the trained weights in it, so that what the config ignores is still there.
Result<VersionFile> Merge(const ModelFiles& files, const Publication& publication) {
  RONDO_ASSIGN(VersionFile file, ReadNewest(files));
  RONDO_ASSIGN(const std::string config, ReadConfig(files.config));
  if (!publication.force) RONDO_TRY(CheckNotSuperseded(files, file, config, publication.origin));
  for (const auto& [name, tensor] : publication.weights) file.tensors[name] = tensor;
  file.metadata[kPublisherKey] = publication.origin.trainers.back();
  if (publication.model.batch_first) file.metadata[kLayoutKey] = kBatchFirstLayout;
  const Result<Model> loaded = BuildModel(file.tensors, config, file.metadata);
  BareStack trained = publication.model.stack();
  trained.SetParameters(publication.weights);
  if (loaded) trained.spec.precision = loaded->precision;
  if (loaded && loaded->identity.hash == HashOf(trained)) return file;
  return Fail(Code::kFailedPrecondition, "the files of model {} now describe other layers",
              Quoted(files.name));
}

// Makes `partial` the first free version after `highest`. Renaming onto a folder that is not empty
// fails.
Result<int64_t> Install(const fs::path& partial, const LastVersionFile& last, int64_t highest,
                        const VersionPolicy& policy) {
  const fs::path folder = partial.parent_path();
  int64_t version = std::max(highest, last.Read());
  std::error_code error;
  do {
    ++version;
    if (!policy.Allows(version)) {
      return Fail(Code::kFailedPrecondition,
                  "the model's {} pins other versions than {}, which would not be served; add that "
                  "to its version_policy, or remove the policy",
                  kTritonConfigName, version);
    }
    RONDO_TRY(last.Write(version));
    fs::rename(partial, folder / std::to_string(version), error);
  } while (error == std::errc::directory_not_empty || error == std::errc::file_exists ||
           error == std::errc::not_a_directory);
  if (error) return CannotWrite(folder, error);
  SyncFolder(folder);
  return version;
}

// Absent where the newest version changed while the file was written.
Result<std::optional<int64_t>> TryToPublish(const fs::path& folder, const fs::path& partial,
                                            const Publication& publication) {
  RONDO_ASSIGN(const ModelFiles files, FilesOf(folder, publication.model));
  RONDO_ASSIGN(const VersionFile file, Merge(files, publication));
  std::error_code error;
  fs::create_directories(partial, error);
  if (error) return CannotWrite(partial.parent_path(), error);
  RONDO_TRY(WriteSafetensors(partial / "model.safetensors", file.tensors, file.metadata));

  const LastVersionFile last(partial.parent_path());
  RONDO_ASSIGN(const ModelFiles now, FilesOf(folder, publication.model));
  const int64_t newest = now.versions.begin()->first;
  if (newest != files.versions.begin()->first) return std::nullopt;
  return Install(partial, last,
                 std::max({newest, publication.origin.version, publication.highest_served}),
                 now.policy);
}

}  // namespace

Result<int64_t> PublishVersion(const fs::path& folder, const Publication& publication) {
  const fs::path partial = PartialPath(folder / publication.model.name / "version");
  while (true) {
    const Result<std::optional<int64_t>> tried = TryToPublish(folder, partial, publication);
    std::error_code ignored;
    fs::remove_all(partial, ignored);
    RONDO_ASSIGN(const std::optional<int64_t> version, tried);
    if (version) return *version;
  }
}

}  // namespace rondo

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
#include "server/loader/config.h"
#include "server/loader/discovery.h"
#include "server/loader/repository.h"
#include "server/loader/version_file.h"
#include "server/loader/weights_files.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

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

Result<ModelFiles> FilesOf(const fs::path& folder, const Model& model) {
  RONDO_ASSIGN(std::vector<ModelFiles> all, FindModels(folder));
  const auto files = std::ranges::find(all, model.name, &ModelFiles::name);
  if (files != all.end() && files->refusal.empty()) return std::move(*files);
  return Fail(Code::kFailedPrecondition, "model {} is gone from the folder, or refused",
              Quoted(model.name));
}

// The newest up to `highest` that has the model's format and can be read, with its number.
Result<std::pair<int64_t, std::unique_ptr<VersionFile>>> ReadNewest(
    const ModelFiles& files, int64_t highest, const Publication& publication) {
  const bool onnx = publication.model.from_onnx;
  Result<std::unique_ptr<VersionFile>> read =
      Fail(Code::kFailedPrecondition,
           "model {} has no {} file, so it takes no trained version; fetch the weights instead",
           Quoted(files.name), onnx ? "ONNX" : "safetensors");
  for (const auto& [version, path] : files.versions) {
    const std::optional file = WeightsFile::Of(path);
    const WeightsFormat format = onnx ? WeightsFormat::kOnnx : WeightsFormat::kSafetensors;
    if (version > highest || !file || file->format != format) continue;
    read = ReadConfigOfVersion(files, version).and_then([&](const std::string& config) {
      return VersionFile::Read(path, config, publication);
    });
    if (read) return std::pair(version, *std::move(read));
  }
  return std::unexpected(read.error());
}

// That the newest version is the trainer's own, or the one that it began with, or older than that.
Status CheckNotSuperseded(const ModelFiles& files, int64_t version, const VersionFile& file,
                          const TrainerOrigin& origin) {
  const int64_t newest = files.versions.begin()->first;
  if (newest < origin.version) return {};
  if (newest == version && std::ranges::contains(origin.trainers, file.publisher())) return {};
  if (newest == origin.version && (newest != version || file.IsOrigin())) return {};
  return Fail(Code::kFailedPrecondition,
              "the trainer began with version {} of model {}, and someone else has {} version "
              "{}; begin a trainer from that, or publish over it with force",
              origin.version, Quoted(files.name), newest == origin.version ? "replaced" : "added",
              newest);
}

// Where the config lists the versions to serve, a new one displaces nobody's. It then follows the
// trainer's own version, since a newer one may have other layers.
Status WriteVersion(const ModelFiles& files, bool listed, const Publication& publication,
                    const fs::path& to) {
  const int64_t own = publication.model.version;
  const int64_t highest =
      listed && files.versions.contains(own) ? own : files.versions.begin()->first;
  RONDO_ASSIGN(const auto newest, ReadNewest(files, highest, publication));
  const auto& [version, file] = newest;
  if (!publication.force && !listed)
    RONDO_TRY(CheckNotSuperseded(files, version, *file, publication.origin));
  RONDO_ASSIGN(const std::string bytes, file->WithTrainedWeights());
  std::error_code error;
  fs::create_directories(to, error);
  if (error) return CannotWrite(to.parent_path(), error);
  if (files.own_configs.contains(version)) {
    RONDO_ASSIGN(const std::string config, ReadConfig(files.ConfigOf(version)));
    RONDO_TRY(WriteFile(to / "config.json", config));
  }
  // Triton's config may name the file.
  const fs::path& source = files.versions.at(version);
  if (IsThere(files.folder / kTritonConfigName) &&
      source.parent_path().parent_path() == files.folder)
    return WriteFile(to / source.filename(), bytes);
  return WriteFile(to / (publication.model.from_onnx ? "model.onnx" : "model.safetensors"), bytes);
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
Result<std::optional<Published>> TryToPublish(const fs::path& folder, const fs::path& partial,
                                              const Publication& publication) {
  RONDO_ASSIGN(const ModelFiles files, FilesOf(folder, publication.model));
  RONDO_ASSIGN(const auto shares, ReadShares(files));
  const bool listed = !shares.empty();
  RONDO_TRY(WriteVersion(files, listed, publication, partial));

  const LastVersionFile last(partial.parent_path());
  RONDO_ASSIGN(const ModelFiles now, FilesOf(folder, publication.model));
  const int64_t newest = now.versions.begin()->first;
  if (newest != files.versions.begin()->first) return std::nullopt;
  const int64_t highest =
      std::max({newest, publication.origin.version, publication.highest_served});
  RONDO_ASSIGN(const int64_t version,
               Install(partial, last, highest, listed ? VersionPolicy() : now.policy));
  return Published{version, !listed || shares.contains(version)};
}

}  // namespace

Result<Published> PublishVersion(const fs::path& folder, const Publication& publication) {
  const fs::path partial = PartialPath(folder / publication.model.name / "version");
  while (true) {
    const Result<std::optional<Published>> tried = TryToPublish(folder, partial, publication);
    std::error_code ignored;
    fs::remove_all(partial, ignored);
    RONDO_ASSIGN(const std::optional<Published> published, tried);
    if (published) return *published;
  }
}

}  // namespace rondo

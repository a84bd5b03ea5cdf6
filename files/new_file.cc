#include "files/new_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "base/text.h"
#include "files/file.h"

namespace rondo {

namespace fs = std::filesystem;

std::unexpected<Error> Cannot(std::string_view verb, const fs::path& path, int error) {
  return Fail(error == ENOENT ? Code::kNotFound : Code::kFailedPrecondition, "cannot {} {}: {}",
              verb, Quoted(path.native()), std::generic_category().message(error));
}

void NewFile::Remove::operator()(const fs::path* path) const {
  unlink(path->c_str());
  delete path;
}

Result<NewFile> NewFile::Create(const fs::path& path, bool slow) {
  constexpr int kFlags = O_WRONLY | O_CLOEXEC, kMode = 0666;
  constexpr int kPrivate = 0600;  // Until it gets the mode of the file that it replaces.
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return Cannot("write", path, EISDIR);
  NewFile file;
  file.path_ = path;
  int number = -1;
  if (fs::is_other(path, ignored)) {
    number = open(path.c_str(), kFlags);
  } else {
    const fs::path linked = fs::canonical(path, ignored);
    file.target_ = linked.empty() ? path : linked;
    if (slow && fs::exists("/proc/self/fd", ignored))
      number = open((file.target_.parent_path() / ".").c_str(), kFlags | O_TMPFILE, kMode);
    if (number < 0) {
      file.partial_.reset(new fs::path(PartialPath(file.target_)));
      number = open(file.partial_->c_str(), kFlags | O_CREAT | O_EXCL,
                    linked.empty() ? kMode : kPrivate);
    }
  }
  if (number < 0) return Cannot("write", path, errno);
  file.descriptor_ = Descriptor(number);
  return file;
}

Status NewFile::Write(std::string_view bytes) {
  synced_ = false;
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return Cannot("write", path_, errno);
    if (written > 0) bytes.remove_prefix(written);
  }
  return {};
}

Status NewFile::Sync() {
  if (target_.empty() || synced_) return {};
  if (fsync(descriptor()) != 0) return Cannot("write", path_, errno);
  if (!partial_) {
    const std::string own = Format("/proc/self/fd/{}", descriptor());
    partial_.reset(new fs::path(PartialPath(target_)));
    if (linkat(AT_FDCWD, own.c_str(), AT_FDCWD, partial_->c_str(), AT_SYMLINK_FOLLOW) != 0)
      return Cannot("write", path_, errno);
  }
  std::error_code ignored;
  if (const fs::file_status earlier = fs::status(target_, ignored); fs::exists(earlier))
    fs::permissions(*partial_, earlier.permissions(), ignored);
  synced_ = true;
  return {};
}

Status NewFile::Commit() {
  if (target_.empty()) return {};
  RONDO_TRY(Sync());
  if (std::rename(partial_->c_str(), target_.c_str()) != 0) return Cannot("write", path_, errno);
  SyncFolder(target_.parent_path());
  return {};
}

}  // namespace rondo

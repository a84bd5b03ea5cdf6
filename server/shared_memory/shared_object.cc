#include "server/shared_memory/shared_object.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>

#include "base/text.h"

namespace rondo {
namespace {

std::string Cause(int error) { return std::generic_category().message(error); }

// All zero where it fails.
struct stat StatOf(const Descriptor& file) {
  struct stat found{};
  if (fstat(file.get(), &found) != 0) found = {};
  return found;
}

// Repeats a pread or a pwrite until all is moved. Returns errno, ENODATA at the file's end, or
// zero.
int MoveAll(int64_t bytes, const auto& move) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t moved = move(done);
    if (moved == 0) return ENODATA;
    if (moved < 0 && errno != EINTR) return errno;
    done += std::max<ssize_t>(moved, 0);
  }
  return 0;
}

}  // namespace

Result<SharedObject> SharedObject::Open(std::string_view key, uid_t user) {
  const std::string_view name = key.substr(key.starts_with('/') ? 1 : 0);
  if (name.empty() || name.size() > NAME_MAX || name.contains('/') || name.contains('\0') ||
      name == "." || name == "..") {
    return Invalid(R"(the key {} needs to be a name for shm_open, such as "/input", and no path)",
                   Quoted(key));
  }
  // This only finds the file: it follows no link, and opens no pipe or device.
  const Descriptor path(
      open(Format("{}/{}", kSharedFolder, name).c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
  if (!path) {
    const std::string cause = Cause(errno);
    return Fail(Code::kNotFound,
                "cannot find the key {}: {}; create it first, in the {} that the server has",
                Quoted(key), cause, kSharedFolder);
  }
  const struct stat found = StatOf(path);
  if (!S_ISREG(found.st_mode) || found.st_uid != user) {
    return Fail(Code::kPermissionDenied,
                "the key {} needs to name a regular file that the client's user ({}) owns",
                Quoted(key), user);
  }
  // Without O_NONBLOCK, a lease on the file would hold this up.
  Descriptor file(
      open(Format("/proc/self/fd/{}", path.get()).c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
  if (!file) {
    const std::string cause = Cause(errno);
    return Fail(Code::kFailedPrecondition,
                "cannot open the key {}: {}; the server's user ({}) needs to read and write it",
                Quoted(key), cause, geteuid());
  }
  return SharedObject(key, std::move(file), {found.st_dev, found.st_ino});
}

bool SharedObject::IsUnlinked() const { return StatOf(file_).st_nlink == 0; }

Status SharedObject::CheckHas(uint64_t offset, uint64_t bytes) const {
  const auto size = static_cast<uint64_t>(StatOf(file_).st_size);
  if (offset <= size && bytes <= size - offset) return {};
  return Invalid("the shared memory {} has {} bytes, which is too few for {} at the offset {}",
                 Quoted(key_), size, bytes, offset);
}

Result<std::string> SharedObject::Read(int64_t offset, int64_t bytes) const {
  std::string copy;
  int error = 0;
  copy.resize_and_overwrite(bytes, [&](char* to, size_t) {
    error = MoveAll(bytes, [&](int64_t done) {
      return pread(file_.get(), to + done, bytes - done, offset + done);
    });
    return error == 0 ? bytes : 0;
  });
  if (error == 0) return copy;
  RONDO_TRY(CheckHas(offset, bytes));
  return Invalid("cannot read the shared memory {}: {}; keep its size while it is registered",
                 Quoted(key_), Cause(error));
}

Status SharedObject::Write(int64_t offset, std::string_view bytes) const {
  RONDO_TRY(CheckHas(offset, bytes.size()));
  const int error = MoveAll(std::ssize(bytes), [&](int64_t done) {
    return pwrite(file_.get(), bytes.data() + done, bytes.size() - done, offset + done);
  });
  if (error == 0) return {};
  return Fail(Code::kResourceExhausted, "cannot write the shared memory {}: {}; make room in {}",
              Quoted(key_), Cause(error), kSharedFolder);
}

int64_t SharedObject::MissingBytes(int64_t offset, int64_t bytes) const {
  constexpr int64_t kStatBlock = 512;
  const struct stat now = StatOf(file_);
  if (bytes == 0 || now.st_blocks * kStatBlock >= now.st_size) return 0;
  const int64_t hole = lseek(file_.get(), offset, SEEK_HOLE);
  if (hole < 0 || hole >= offset + bytes) return 0;
  const int64_t page = now.st_blksize;
  return ((offset + bytes - 1) / page - hole / page + 1) * page;
}

}  // namespace rondo

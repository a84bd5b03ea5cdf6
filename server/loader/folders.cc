#include "server/loader/folders.h"

#include "base/text.h"

namespace rondo {

namespace fs = std::filesystem;

Result<Paths> List(const fs::path& folder) {
  Paths paths;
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

Paths EntriesOf(const fs::path& path) { return List(path).value_or(Paths()); }

bool IsThere(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

bool IsFolder(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

int64_t FileSize(const fs::path& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  return error ? 0 : static_cast<int64_t>(size);
}

}  // namespace rondo

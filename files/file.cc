#include "files/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <random>
#include <system_error>

#include "base/format.h"
#include "files/new_file.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

using File = std::unique_ptr<std::FILE, decltype([](std::FILE* file) { std::fclose(file); })>;

}  // namespace

Result<std::string> ReadFile(const fs::path& path) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) return Cannot("read", path, errno);
  std::string bytes;
  std::error_code unsized;
  if (const uintmax_t size = fs::file_size(path, unsized); !unsized) bytes.reserve(size);
  std::string block(size_t{1} << 20, '\0');
  while (std::feof(file.get()) == 0) {
    bytes.append(block, 0, std::fread(block.data(), 1, block.size(), file.get()));
    if (std::ferror(file.get()) != 0) return Cannot("read", path, errno);
  }
  return bytes;
}

fs::path PartialPath(const fs::path& path) {
  return path.parent_path() /
         Format(".{:.200}.{:08x}.partial", path.filename().native(), std::random_device()());
}

void SyncFolder(const fs::path& folder) {
  const int descriptor = open((folder / ".").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);  // Some file systems cannot, and the files are whole either way.
  close(descriptor);
}

Status WriteFile(const fs::path& path, std::string_view bytes) {
  RONDO_ASSIGN(NewFile file, NewFile::Create(path, /*slow=*/false));
  RONDO_TRY(file.Write(bytes));
  return file.Commit();
}

}  // namespace rondo

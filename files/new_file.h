// A file that takes its name only once it is whole.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "base/result.h"
#include "files/descriptor.h"

namespace rondo {

// Until Commit, what has that name stays as it is. A device or a pipe, which
// cannot be replaced, is written to.
class NewFile {
 public:
  // One that is `slow` to write has no name meanwhile where the file system allows, so that even a
  // process that is killed leaves nothing. Any other has a hidden one, and needs no hard links.
  static Result<NewFile> Create(const std::filesystem::path& path, bool slow = true);

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_.get(); }

  Status Write(std::string_view bytes);
  // Does all of Commit that needs room on the disk, for a caller who has several files.
  Status Sync();
  Status Commit();

 private:
  struct Remove {
    void operator()(const std::filesystem::path* path) const;
  };

  NewFile() = default;

  std::filesystem::path path_;
  std::filesystem::path target_;  // Past any links. Empty for a device or a pipe.
  std::unique_ptr<const std::filesystem::path, Remove> partial_;  // Its hidden name, if it has one.
  Descriptor descriptor_;
  bool synced_ = false;
};

// "cannot VERB PATH", with the words for that errno.
std::unexpected<Error> Cannot(std::string_view verb, const std::filesystem::path& path, int error);

}  // namespace rondo

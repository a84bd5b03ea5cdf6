// A client's POSIX shared-memory object.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "base/result.h"
#include "files/descriptor.h"

namespace rondo {

inline constexpr const char* kSharedFolder = "/dev/shm";

// It is copied from and to, and never mapped, so nothing that its client does to it can raise a
// signal here. It stays the same file whatever becomes of its key. Any thread may call it.
class SharedObject {
 public:
  // `key` is as for shm_open. Only a regular file of that user is ever opened.
  static Result<SharedObject> Open(std::string_view key, uid_t user);

  bool IsSame(const SharedObject& other) const { return id_ == other.id_; }
  bool IsUnlinked() const;

  // That it has those bytes now. The three below need an offset and a size that passed this once.
  Status CheckHas(uint64_t offset, uint64_t bytes) const;
  Result<std::string> Read(int64_t offset, int64_t bytes) const;
  Status Write(int64_t offset, std::string_view bytes) const;
  // The most memory that a write there would add to it.
  int64_t MissingBytes(int64_t offset, int64_t bytes) const;

 private:
  SharedObject(std::string_view key, Descriptor file, std::pair<dev_t, ino_t> id)
      : key_(key), file_(std::move(file)), id_(std::move(id)) {}

  std::string key_;
  Descriptor file_;
  std::pair<dev_t, ino_t> id_;
};

}  // namespace rondo

#include "server/shared_memory/added_pages.h"

#include <sys/statvfs.h>

#include <algorithm>

#include "server/shared_memory/shared_object.h"

namespace rondo {

Status AddedPages::Add(int64_t bytes) {
  if (bytes == 0) return {};
  const std::scoped_lock lock(mutex_);
  const int64_t most = HostMemory::limit() / 4;
  if (bytes > most - bytes_) {
    return Fail(Code::kResourceExhausted,
                "the server may add {} MiB to shared memory, a quarter of --max-memory-bytes; fill "
                "a region with zeros before its first use, or remove objects from {}",
                most >> 20, kSharedFolder);
  }
  if (!HostMemory::HasRoom(bytes)) return OutOfHostMemory();
  room_ = Reservation::Force(bytes_ += bytes);
  return {};
}

void AddedPages::ForgetFreed() {
  const std::scoped_lock lock(mutex_);
  struct statvfs folder{};
  if (statvfs(kSharedFolder, &folder) != 0) return;
  const auto used = static_cast<int64_t>((folder.f_blocks - folder.f_bfree) * folder.f_frsize);
  room_ = Reservation::Force(bytes_ = std::min(bytes_, used));
}

}  // namespace rondo

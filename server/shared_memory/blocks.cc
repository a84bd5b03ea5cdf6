#include "server/shared_memory/blocks.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

namespace rondo {
namespace {

// Older headers lack these.
constexpr int kSealFutureWrite = 0x10, kPopulateRead = 22;

// Only a memfd takes seals, and no other file is touched before that is known. One of huge pages
// can fault for want of them.
Result<int64_t> FixSize(const Descriptor& file) {
  struct statfs system{};
  struct stat found{};
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0 ||
      fstatfs(file.get(), &system) != 0 || system.f_type != TMPFS_MAGIC ||
      fstat(file.get(), &found) != 0 || found.st_size == 0) {
    return Invalid("a block needs to be a memfd with MFD_ALLOW_SEALING, a size and no huge pages");
  }
  return found.st_size;
}

std::unexpected<Error> Failure(std::string_view action) {
  const std::string cause = std::generic_category().message(errno);
  return Fail(Code::kFailedPrecondition, "cannot {} the block: {}; send a new memfd with no seals",
              action, cause);
}

}  // namespace

class Blocks::Usage {
 public:
  explicit Usage(const Options& options) : options_(options) {}

  Status Take(const std::string& caller, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    const Amount own = callers_.contains(caller) ? callers_[caller] : Amount();
    RONDO_TRY(Check(1, options_.max_blocks, all_.blocks, "--max-regions"));
    RONDO_TRY(Check(1, options_.max_caller_blocks, own.blocks, "--max-caller-regions"));
    RONDO_TRY(Check(bytes, options_.max_bytes, all_.bytes, "--max-shared-bytes"));
    RONDO_TRY(Check(bytes, options_.max_caller_bytes, own.bytes, "--max-caller-shared-bytes"));
    Change(caller, 1, bytes);
    return {};
  }

  void Give(const std::string& caller, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    Change(caller, -1, -bytes);
  }

 private:
  struct Amount {
    int64_t blocks = 0, bytes = 0;
  };

  static Status Check(int64_t more, int64_t limit, int64_t used, std::string_view flag) {
    if (limit == 0 || more <= limit - used) return {};
    return Fail(Code::kResourceExhausted, "the block is past the limit of {} ({}); drop another",
                limit, flag);
  }

  void Change(const std::string& caller, int64_t blocks, int64_t bytes) {
    for (Amount* amount : {&all_, &callers_[caller]}) {
      amount->blocks += blocks;
      amount->bytes += bytes;
    }
    if (callers_[caller].blocks == 0) callers_.erase(caller);
  }

  const Options options_;
  std::mutex mutex_;  // Guards the two below.
  Amount all_;
  std::map<std::string, Amount> callers_;
};

Blocks::Blocks(const Options& options) : usage_(std::make_shared<Usage>(options)) {}

Result<BlockSlice> Blocks::Map(const std::string& caller, const Descriptor& file) {
  RONDO_ASSIGN(const int64_t size, FixSize(file));
  RONDO_TRY(usage_->Take(caller, size));
  void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  std::shared_ptr<void> owner(start, [usage = usage_, caller, size](void* mapped) {
    if (mapped != MAP_FAILED) munmap(mapped, size);
    usage->Give(caller, size);
  });
  if (start == MAP_FAILED) return Failure("map");
  // This seal also forbids new holes. A page that the server touched first would be charged to it.
  if (fcntl(file.get(), F_ADD_SEALS, kSealFutureWrite) != 0) return Failure("seal");
  if (lseek(file.get(), 0, SEEK_HOLE) != size)
    return Invalid("some of the block's pages do not exist; map it with MAP_POPULATE first");
  madvise(start, size, MADV_DONTDUMP);
  madvise(start, size, kPopulateRead);  // Or the first call would take the faults.
  return BlockSlice{{static_cast<char*>(start), static_cast<size_t>(size)}, std::move(owner)};
}

Result<std::string> Blocks::Add(const std::string& caller, const Descriptor& file) {
  RONDO_ASSIGN(BlockSlice whole, Map(caller, file));
  std::string handle = Unguessable();
  const std::scoped_lock lock(mutex_);
  named_.emplace(handle, Named{caller, std::move(whole)});
  return handle;
}

void Blocks::Drop(const std::string& handle) {
  std::unique_lock lock(mutex_);
  const auto dropped = named_.extract(handle);
  lock.unlock();  // Before it is unmapped, which takes a while.
}

Result<BlockSlice> Blocks::Find(std::string_view caller, std::string_view handle, uint64_t offset,
                                uint64_t size) const {
  const std::scoped_lock lock(mutex_);
  const auto found = named_.find(handle);
  if (found == named_.end() || found->second.caller != caller) {
    return Fail(Code::kNotFound,
                "the caller has no such block of shared memory on this replica; share it again");
  }
  const auto& [bytes, owner] = found->second.whole;
  if (offset > bytes.size() || size > bytes.size() - offset) {
    return Invalid("the block has {} bytes, which is too few for {} at the offset {}", bytes.size(),
                   size, offset);
  }
  return BlockSlice{bytes.subspan(offset, size), owner};
}

std::string Unguessable() {
  std::array<uint64_t, 2> bits{};
  while (getrandom(bits.data(), sizeof(bits), 0) != sizeof(bits)) {
    if (errno != EINTR) std::abort();
  }
  return Format("{:016x}{:016x}", bits[0], bits[1]);
}

}  // namespace rondo

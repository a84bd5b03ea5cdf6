// Replaces the program's operator new with one that HostMemory counts and a Meter can refuse.
#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "base/host_memory.h"
#include "base/kept_blocks.h"

namespace {

using rondo::KeptBlocks;

// The kept blocks take no more than that, nor more than that share of the memory.
constexpr int64_t kMostKeptBytes = int64_t{128} << 20, kKeptShare = 16;

}  // namespace

// The sanitizers' own operators do not pass the other forms on to these two, so all are here.
void* operator new(size_t size) {
  const auto wanted = static_cast<int64_t>(size);
  void* block = wanted >= KeptBlocks::kLeastBytes ? KeptBlocks::Take(wanted) : nullptr;
  if (block == nullptr)
    block = std::malloc(std::max<size_t>(size, 1));  // It touches none of a large block.
  const auto bytes = static_cast<int64_t>(malloc_usable_size(block));
  if (block == nullptr || !rondo::Meter::Allows(bytes)) {
    std::free(block);
    throw std::bad_alloc();
  }
  rondo::HostMemory::Count(bytes);
  return block;
}

void operator delete(void* block) noexcept {
  const auto bytes = static_cast<int64_t>(malloc_usable_size(block));
  rondo::HostMemory::Count(-bytes);
  rondo::Meter::NoteRelease(bytes);
  if (bytes < KeptBlocks::kLeastBytes) return std::free(block);
  KeptBlocks::Keep(block, std::min(kMostKeptBytes, rondo::HostMemory::limit() / kKeptShare));
}

void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept try {
  return operator new(size);
} catch (const std::bad_alloc&) {
  return nullptr;
}

void* operator new[](size_t size) { return operator new(size); }
void* operator new[](size_t size, const std::nothrow_t& tag) noexcept {
  return operator new(size, tag);
}
void operator delete(void* block, size_t /*size*/) noexcept { operator delete(block); }
void operator delete[](void* block) noexcept { operator delete(block); }
void operator delete[](void* block, size_t /*size*/) noexcept { operator delete(block); }

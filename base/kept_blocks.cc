#include "base/kept_blocks.h"

#include <malloc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <mutex>
#include <span>

namespace rondo {
namespace {

struct Block {
  void* data = nullptr;
  int64_t bytes = 0;
  bool unused = false;
};

// These are used within operator new, and so allocate nothing.
constinit std::mutex mutex;
constinit std::array<Block, 32> room{};
constinit std::span<Block> blocks(room.data(), 0);  // The oldest first.
constinit int64_t kept_bytes = 0;

void* Remove(std::span<Block>::iterator at) {
  void* data = at->data;
  kept_bytes -= at->bytes;
  std::shift_left(at, blocks.end(), 1);
  blocks = blocks.first(blocks.size() - 1);
  return data;
}

}  // namespace

void* KeptBlocks::Take(int64_t bytes) noexcept {
  const std::scoped_lock lock(mutex);
  const auto found = std::ranges::find_if(
      blocks, [&](const Block& at) { return at.bytes >= bytes && at.bytes - bytes <= bytes / 8; });
  if (found != blocks.end()) return Remove(found);
  for (const int64_t left = kept_bytes - bytes; !blocks.empty() && kept_bytes > left;)
    std::free(Remove(blocks.begin()));
  return nullptr;
}

void KeptBlocks::Keep(void* block, int64_t most) noexcept {
  const auto bytes = static_cast<int64_t>(malloc_usable_size(block));
  if (bytes > most) return std::free(block);
  const std::scoped_lock lock(mutex);
  while (blocks.size() == room.size() || kept_bytes + bytes > most)
    std::free(Remove(blocks.begin()));
  blocks = std::span(room).first(blocks.size() + 1);
  blocks.back() = {block, bytes};
  kept_bytes += bytes;
}

void KeptBlocks::FreeUnused() noexcept {
  const std::scoped_lock lock(mutex);
  while (!blocks.empty() && blocks.front().unused) std::free(Remove(blocks.begin()));
  for (Block& block : blocks) block.unused = true;
}

bool KeptBlocks::FreeAll() noexcept {
  const std::scoped_lock lock(mutex);
  const bool any = !blocks.empty();
  while (!blocks.empty()) std::free(Remove(blocks.begin()));
  return any;
}

}  // namespace rondo

#include "kernels/host_arena.h"

#include <algorithm>

namespace rondo {

HostArena::HostArena(std::span<std::byte> memory) : memory_(memory), gaps_{{0, size()}} {}

HostArena::Block HostArena::Take(int64_t bytes, int64_t end) {
  bytes = Padded(std::max<int64_t>(bytes, 1));
  const std::scoped_lock lock(mutex_);
  const auto gap = std::ranges::find_if(gaps_, [&](const Gap& at) { return at.bytes >= bytes; });
  if (gap == gaps_.end() || gap->first + bytes > end) return nullptr;
  Block block(base() + gap->first, {this, bytes});
  gap->first += bytes;
  gap->bytes -= bytes;
  if (gap->bytes == 0) gaps_.erase(gap);
  return block;
}

void HostArena::Free(Gap freed) {
  const std::scoped_lock lock(mutex_);
  auto next = std::ranges::lower_bound(gaps_, freed.first, {}, &Gap::first);
  if (next != gaps_.end() && next->first == freed.first + freed.bytes) {
    freed.bytes += next->bytes;
    next = gaps_.erase(next);
  }
  if (next != gaps_.begin() && next[-1].first + next[-1].bytes == freed.first) {
    next[-1].bytes += freed.bytes;
  } else {
    gaps_.insert(next, freed);
  }
}

}  // namespace rondo

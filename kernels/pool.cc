#include "kernels/pool.h"

#include <algorithm>
#include <bit>

namespace rondo {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Four sizes to each doubling: a block wastes under a quarter.
int64_t BlockSize(int64_t bytes) {
  const auto grain =
      std::max<int64_t>(256, static_cast<int64_t>(std::bit_floor<uint64_t>(bytes) / 4));
  return (bytes + grain - 1) / grain * grain;
}

}  // namespace

void Pool::Return::operator()(void* block) const {
  pool->free_[bytes].insert(block);
  pool->in_use_ -= bytes;
}

Result<Pool::Block> Pool::Take(int64_t bytes) {
  if (bytes == 0) return Block();
  bytes = BlockSize(bytes);
  std::set<void*>& free = free_[bytes];
  void* block = free.empty() ? Reserve(bytes) : free.extract(free.begin()).value();
  if (block == nullptr) {
    return Fail(Code::kResourceExhausted,
                "out of device memory: {} MiB more are needed, with {} MiB in use and a limit of "
                "{} MiB{}",
                (bytes + kMiB - 1) / kMiB, in_use_ / kMiB, limit() / kMiB,
                reserved_ + bytes <= limit() ? ", but other work holds the rest" : "");
  }
  peak_ = std::max(peak_, in_use_ += bytes);
  recent_peak_ = std::max<int64_t>(recent_peak_, in_use_);
  return Block(block, {this, bytes});
}

void* Pool::Reserve(int64_t bytes) {
  // Ever-changing shapes would otherwise leave a free block of every size.
  const int64_t plateau = 4 * std::max({peak_, in_use_ + bytes, 16 * kMiB});
  if (reserved_ + bytes > std::min(limit(), plateau)) Trim();
  if (reserved_ + bytes > limit()) return nullptr;
  void* block = options_.allocate(bytes);
  if (block == nullptr) {
    Trim();
    block = options_.allocate(bytes);
  }
  if (block != nullptr) reserved_ += bytes;
  return block;
}

void Pool::Discard(Block block) {
  if (block == nullptr) return;
  in_use_ -= block.get_deleter().bytes;
  reserved_ -= block.get_deleter().bytes;
  options_.release(block.release());
}

void Pool::Trim() {
  for (auto& [bytes, blocks] : free_) {
    std::ranges::for_each(blocks, options_.release);
    reserved_ -= bytes * std::ssize(blocks);
    blocks.clear();
  }
}

}  // namespace rondo

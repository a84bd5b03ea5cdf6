#include "client/cpp/link/block_link.h"

#include <poll.h>

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "proto/link/protocol.h"

namespace rondo {
namespace {

using std::chrono::steady_clock;

constexpr std::chrono::seconds kLongestIdle(5), kPauseAfterRefusal(5);
constexpr size_t kMostIdleBytes = 1 << 30;

// Up to one of four sizes in each octave, so that calls of similar sizes use the same block.
size_t Rounded(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 4, 4096);
  return (bytes + step - 1) / step * step;
}

size_t SizeOf(const std::unique_ptr<BlockLink::Block>& block) {
  return block->memory.bytes().size();
}

}  // namespace

BlockLink::Block::~Block() {
  if (const auto own = link.lock()) link::Send(own->socket_, link::kDropBlock + handle);
}

bool BlockLink::IsOpen() const {
  pollfd watched{.fd = socket_.get()};
  return poll(&watched, 1, 0) <= 0;
}

std::unique_ptr<BlockLink::Block> BlockLink::Take(size_t bytes, Deadline deadline) {
  std::unique_lock lock(mutex_);
  used_ = steady_clock::now();
  for (auto at = idle_.end(); at != idle_.begin();) {
    if (const size_t size = SizeOf(*--at); size < bytes || size > 3 * bytes) continue;
    std::unique_ptr<Block> found = std::move(*at);
    idle_.erase(at);
    return found;
  }
  if (used_ < full_until_) return nullptr;
  lock.unlock();
  const std::scoped_lock turn(asking_);
  link::Packet answer{"", Descriptor()};
  if (auto memory = SharedBlock::Share(socket_, link::kAddBlock, Rounded(bytes), answer, deadline))
    return std::make_unique<Block>(weak_from_this(), *std::move(memory), std::move(answer.bytes));
  lock.lock();
  full_until_ = steady_clock::now() + kPauseAfterRefusal;
  return nullptr;
}

void BlockLink::Give(std::unique_ptr<Block> block) {
  const std::scoped_lock lock(mutex_);
  block->used = used_ = steady_clock::now();
  idle_.push_back(std::move(block));
  while (std::ranges::fold_left(idle_ | std::views::transform(SizeOf), size_t{0}, std::plus()) >
         kMostIdleBytes) {
    idle_.erase(idle_.begin());
  }
}

bool BlockLink::Sweep() {
  const std::scoped_lock lock(mutex_);
  const steady_clock::time_point oldest = steady_clock::now() - kLongestIdle;
  std::erase_if(idle_, [&](const std::unique_ptr<Block>& block) { return block->used < oldest; });
  return used_ < oldest;
}

}  // namespace rondo

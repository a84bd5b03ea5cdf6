#include "server/runtime/queue_bytes.h"

#include <algorithm>
#include <utility>

namespace rondo {

bool QueueBytes::Account::IsLarge(int64_t bytes) const {
  return bytes > std::min(limit / 16, 4 * HostMemory::kLargeBytes);
}

bool QueueBytes::Account::Admits(int64_t held, int64_t bytes, int64_t unwritten, bool idle) const {
  if (FitsFreely(held, bytes)) return true;
  const int64_t small_bytes = held - large_bytes, most_large = limit - limit / 8;
  if (IsLarge(bytes)) return large_count <= (idle ? 1 : 0) && small_bytes <= limit / 16;
  return 2 * bytes + 8 * unwritten <= limit - small_bytes - std::min(large_bytes, most_large);
}

bool QueueBytes::Account::Add(int64_t bytes, int64_t unwritten, bool idle) {
  int64_t held = total;
  while (!IsLarge(bytes) && FitsFreely(held, bytes)) {
    if (total.compare_exchange_weak(held, held + bytes)) return true;
  }
  const std::scoped_lock lock(mutex);
  held = total;
  do {
    if (!Admits(held, bytes, unwritten, idle)) return false;
  } while (!total.compare_exchange_weak(held, held + bytes));
  if (IsLarge(bytes)) {
    large_bytes += bytes;
    ++large_count;
  }
  return true;
}

void QueueBytes::Account::Remove(int64_t bytes) {
  std::unique_lock lock(mutex, std::defer_lock);
  if (IsLarge(bytes)) {
    lock.lock();
    large_bytes -= bytes;
    --large_count;
  }
  total -= bytes;
}

QueueBytes::Lease::Lease(std::shared_ptr<Account> account, int64_t bytes, Reservation room)
    : account_(std::move(account)), bytes_(bytes), room_(std::move(room)) {}

QueueBytes::Lease::~Lease() { account_->Remove(bytes_); }

Result<std::shared_ptr<QueueBytes::Lease>> QueueBytes::Take(int64_t bytes, int64_t unwritten,
                                                            bool idle) {
  RONDO_ASSIGN(Reservation room, Reservation::Take(bytes));
  if (!account_->Add(bytes, unwritten, idle)) return nullptr;
  try {
    return std::make_shared<Lease>(account_, bytes, std::move(room));
  } catch (const std::bad_alloc&) {
    account_->Remove(bytes);
    return OutOfHostMemory();
  }
}

int64_t QueueBytes::bytes() const { return account_->total; }

}  // namespace rondo

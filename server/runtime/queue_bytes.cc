#include "server/runtime/queue_bytes.h"

#include <algorithm>
#include <utility>

namespace rondo {

bool QueueBytes::Account::IsLarge(int64_t bytes) const {
  return bytes > std::min(limit / 16, 4 * HostMemory::kLargeBytes);
}

bool QueueBytes::Account::Admits(int64_t bytes, int64_t unwritten, bool idle) const {
  const int64_t most_large = limit - limit / 8;
  if (small_bytes + large_bytes + bytes <= most_large) return true;
  if (IsLarge(bytes)) return large_count <= (idle ? 1 : 0) && small_bytes <= limit / 16;
  return 2 * bytes + 8 * unwritten <= limit - small_bytes - std::min(large_bytes, most_large);
}

void QueueBytes::Account::Add(int64_t bytes, int sign) {
  (IsLarge(bytes) ? large_bytes : small_bytes) += sign * bytes;
  if (IsLarge(bytes)) large_count += sign;
}

QueueBytes::Lease::Lease(std::shared_ptr<Account> account, int64_t bytes, Reservation room)
    : account_(std::move(account)), bytes_(bytes), room_(std::move(room)) {}

QueueBytes::Lease::~Lease() {
  const std::scoped_lock lock(account_->mutex);
  account_->Add(bytes_, -1);
}

Result<std::shared_ptr<QueueBytes::Lease>> QueueBytes::Take(int64_t bytes, int64_t unwritten,
                                                            bool idle) {
  // Room for the reply is found outside the lock, since that can take some milliseconds.
  RONDO_ASSIGN(Reservation room, Reservation::Take(bytes));
  const std::scoped_lock lock(account_->mutex);
  if (!account_->Admits(bytes, unwritten, idle)) return nullptr;
  auto lease = std::make_shared<Lease>(account_, bytes, std::move(room));
  account_->Add(bytes, 1);
  return lease;
}

int64_t QueueBytes::bytes() const {
  const std::scoped_lock lock(account_->mutex);
  return account_->small_bytes + account_->large_bytes;
}

}  // namespace rondo

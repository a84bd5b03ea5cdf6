// The bytes of a device's requests and replies, from admission until the reply is written.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "base/host_memory.h"

namespace rondo {

// Any thread may call it. Large jobs leave an eighth of the limit to small ones. There each job
// leaves as much again, and far more where its stream has unwritten replies. So neither a huge call
// nor replies that nobody reads keep live streams out. A job that is larger than the rest is
// admitted where no other large one is.
class QueueBytes {
 private:
  struct Account;

 public:
  // It may outlast the queue.
  class Lease {
   public:
    Lease(std::shared_ptr<Account> account, int64_t bytes, Reservation room);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    int64_t bytes() const { return bytes_; }

   private:
    std::shared_ptr<Account> account_;
    int64_t bytes_;
    Reservation room_;  // For the reply, and for its copy on the way to the socket.
  };

  explicit QueueBytes(int64_t limit) : account_(std::make_shared<Account>(limit)) {}

  // Null where the queue is full, and an error where the host is. Where the device is `idle`, one
  // reply may still be on its way: its caller can have read it before its lease has gone.
  Result<std::shared_ptr<Lease>> Take(int64_t bytes, int64_t unwritten, bool idle);
  int64_t bytes() const;

 private:
  struct Account {
    explicit Account(int64_t most) : limit(most) {}

    bool IsLarge(int64_t bytes) const;
    // Whether it fits beside `held` bytes, in the part that large ones may have.
    bool FitsFreely(int64_t held, int64_t bytes) const { return held + bytes <= limit - limit / 8; }
    // The lock is held.
    bool Admits(int64_t held, int64_t bytes, int64_t unwritten, bool idle) const;
    bool Add(int64_t bytes, int64_t unwritten, bool idle);
    void Remove(int64_t bytes);

    std::atomic<int64_t> total =
        0;  // A small job that fits freely changes only this, with no lock.
    const int64_t limit;
    std::mutex mutex;  // Guards all below.
    int64_t large_bytes = 0, large_count = 0;
  };

  std::shared_ptr<Account> account_;
};

}  // namespace rondo

#include "base/host_memory.h"

#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <limits>
#include <mutex>

#include "base/kept_blocks.h"
#include "base/shard.h"

namespace rondo {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();
// Small requests are looked at once they add up to a large one, and each counts as this at least.
constexpr int64_t kLeastSmallBytes = 4 << 10;
constexpr std::chrono::milliseconds kTrimPeriod(100);

// Large requests leave so much of the limit to small ones.
constexpr int64_t kSmallShare = 8;
// While all that is free, each shard may take so much of the limit without a look.
constexpr int64_t kCreditShare = 64 * kShards;

// Each thread counts in one of these, so that few share a cache line.
struct alignas(64) Shard {
  std::atomic<int64_t> counted, reserved, credit;
};
constinit std::array<Shard, kShards> shards{};

constinit std::atomic<int64_t> limit_bytes = kNoLimit, uncounted = 0;
alignas(64) constinit std::atomic<int64_t> large_reserved = 0;
constinit std::atomic<int64_t> small_credit = 0;  // What small requests may take without a look.
constinit std::atomic<bool> shortage = false;
constinit std::atomic<Clock::time_point> next_trim{};

// The rest is for the system's own pages of the process, and for what is allocated unasked.
int64_t Ceiling(bool large) {
  const int64_t limit = limit_bytes;
  return limit - limit / 16 - (large ? limit / kSmallShare : 0);
}

int64_t SumOf(std::atomic<int64_t> Shard::* figure) {
  int64_t total = 0;
  for (const Shard& shard : shards) total += (shard.*figure).load(std::memory_order_relaxed);
  return total;
}

// A sum over the shards is not of one moment, so it is no place for a large one.
std::atomic<int64_t>& ReservedFor(int64_t bytes) {
  return bytes >= HostMemory::kLargeBytes ? large_reserved : shards[OwnShard()].reserved;
}

void EndCredit() {
  for (Shard& shard : shards) shard.credit = 0;
}

int64_t RoomBelow(int64_t ceiling, int64_t wanted) {
  const int64_t left = ceiling - large_reserved - SumOf(&Shard::reserved);
  const int64_t by_count = left - uncounted - HostMemory::counted();
  int64_t by_system = left - ResidentBytes();
  // The difference may be memory that was freed, and that malloc keeps.
  if (by_system < std::min(by_count, wanted) && Clock::now() >= next_trim.load()) {
    next_trim = Clock::now() + kTrimPeriod;
    malloc_trim(0);
    by_system = left - ResidentBytes();
  }
  return std::min(by_count, by_system);
}

bool HasRoomBelow(int64_t ceiling, int64_t bytes) {
  if (RoomBelow(ceiling, bytes) >= bytes) return true;
  if (KeptBlocks::FreeAll() && RoomBelow(ceiling, bytes) >= bytes) return true;
  shortage = true;
  EndCredit();
  return false;
}

}  // namespace

int64_t ResidentBytes(int process) noexcept {
  // Its own file stays open, since the process may come to have no descriptor left.
  static const int own = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  std::array<char, 128> text{};
  int file = own;
  if (process != 0) {
    std::snprintf(text.data(), text.size(), "/proc/%d/statm", process);
    file = open(text.data(), O_RDONLY | O_CLOEXEC);
    text = {};
  }
  const ssize_t size = pread(file, text.data(), text.size() - 1, 0);
  if (process != 0) close(file);
  std::array<int64_t, 3> pages{};  // Mapped, resident, and resident of files.
  char* next = text.data();
  for (int64_t& count : pages) count = size > 0 ? std::strtoll(next, &next, 10) : 0;
  return (pages[1] - pages[2]) * sysconf(_SC_PAGESIZE);
}

void HostMemory::SetLimit(int64_t bytes) {
  uncounted = std::max<int64_t>(ResidentBytes() - counted(), 0);
  small_credit = 0;
  EndCredit();
  limit_bytes = bytes;
}

int64_t HostMemory::limit() { return limit_bytes; }

void HostMemory::Count(int64_t bytes) noexcept {
  shards[OwnShard()].counted.fetch_add(bytes, std::memory_order_relaxed);
}

int64_t HostMemory::counted() { return SumOf(&Shard::counted); }

bool HostMemory::HasRoom(int64_t bytes) noexcept {
  if (limit_bytes == kNoLimit) return true;
  if (bytes >= kLargeBytes) return HasRoomBelow(Ceiling(/*large=*/true), bytes);
  const int64_t taken = std::max(bytes, kLeastSmallBytes);
  std::atomic<int64_t>& own_credit = shards[OwnShard()].credit;
  if (own_credit.fetch_sub(taken) >= taken || small_credit.fetch_sub(taken) >= taken) return true;
  const int64_t ceiling = Ceiling(/*large=*/false), wanted = kLargeBytes + bytes;
  const int64_t room = RoomBelow(ceiling, wanted), limit = limit_bytes;
  if (room < wanted && !HasRoomBelow(ceiling, wanted)) return false;
  if (room >= limit / kSmallShare) own_credit = limit / kCreditShare;
  small_credit = kLargeBytes;
  return true;
}

bool HostMemory::IsFull() { return !HasRoomBelow(Ceiling(/*large=*/false), kLargeBytes); }

int64_t HostMemory::Room() {
  KeptBlocks::FreeAll();
  return std::max<int64_t>(RoomBelow(Ceiling(/*large=*/true), kNoLimit), 0);
}

bool HostMemory::TakeShortage() { return shortage.exchange(false); }

std::unexpected<Error> OutOfHostMemory() {
  if (limit_bytes == kNoLimit) return Fail(Code::kResourceExhausted, "out of host memory");
  return Fail(Code::kResourceExhausted,
              "the server is out of host memory, of which it may use {} MiB (--max-memory-bytes); "
              "retry later, or send less",
              limit_bytes >> 20);
}

bool IsOutOfHostMemory(const Error& error) {
  return error.message == OutOfHostMemory().error().message;
}

Result<Reservation> Reservation::Take(int64_t bytes) {
  static std::mutex mutex;  // Or two large ones could take the same room.
  std::unique_lock lock(mutex, std::defer_lock);
  if (bytes >= HostMemory::kLargeBytes) lock.lock();
  if (!HostMemory::HasRoom(bytes)) return OutOfHostMemory();
  return Force(bytes);
}

Reservation Reservation::Force(int64_t bytes) {
  Reservation made;
  ReservedFor(bytes) += made.bytes_ = bytes;
  return made;
}

Reservation::~Reservation() {
  if (bytes_ != 0) ReservedFor(bytes_) -= bytes_;
}

bool Meter::Add(int64_t bytes) noexcept {
  unchecked_ += bytes;
  // A destructor may allocate while an exception passes, and must not throw another.
  if (unchecked_ >= HostMemory::kLargeBytes && std::uncaught_exceptions() == 0) {
    const int64_t wanted = std::exchange(unchecked_, 0);
    exceeded_ = bytes > most_ - std::max<int64_t>(held_, 0);
    if (exceeded_ || !HostMemory::HasRoom(wanted)) return false;
  }
  held_ += bytes;
  return true;
}

}  // namespace rondo

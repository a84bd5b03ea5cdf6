// The one limit on all of a process's memory, and what counts against it.
#pragma once

#include <cstdint>
#include <new>
#include <utility>

#include "base/result.h"

namespace rondo {

// Two figures must each stay within the limit. One is what has been counted, which includes memory
// that nothing has touched yet. The other is what the system says is resident, which includes what
// libraries take from malloc. Reservations add to both. Any thread may call it.
class HostMemory {
 public:
  // Requests of this size leave an eighth of the limit to smaller ones.
  static constexpr int64_t kLargeBytes = 1 << 20;

  // Until then there is none. What is resident and uncounted now is taken to stay.
  static void SetLimit(int64_t bytes);
  static int64_t limit();

  // Of the heap: positive after an allocation, and negative after its release.
  static void Count(int64_t bytes) noexcept;
  static int64_t counted();

  static bool HasRoom(int64_t bytes) noexcept;
  // Whether even small requests find none.
  static bool IsFull();
  // The most that HasRoom would allow now.
  static int64_t Room();
  // Whether it has found no room since the last call. Caches should then give memory back.
  static bool TakeShortage();
};

// The bytes of a process, or of this one, that the system cannot drop and read again from a file.
int64_t ResidentBytes(int process = 0) noexcept;

// What a std::bad_alloc becomes.
std::unexpected<Error> OutOfHostMemory();
// Whether an error is that one, which says nothing against the work itself.
bool IsOutOfHostMemory(const Error& error);

// Keeps room for memory that is yet to be allocated, or that another process holds.
class Reservation {
 public:
  static Result<Reservation> Take(int64_t bytes);
  // For memory that is in use already.
  static Reservation Force(int64_t bytes);

  Reservation() = default;
  Reservation(Reservation&& other) noexcept : bytes_(std::exchange(other.bytes_, 0)) {}
  Reservation& operator=(Reservation other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Reservation();

 private:
  int64_t bytes_ = 0;
};

// While one lives, an allocation on its thread throws std::bad_alloc where the process has no room,
// or where the thread would hold more than `most` bytes beyond what it held before. It is for work
// that changes nothing shared, and needs a program that links //base:counted_new.
class Meter {
 public:
  explicit Meter(int64_t most = INT64_MAX) : most_(most), outer_(std::exchange(current_, this)) {}
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter() { current_ = outer_; }

  // Whether an allocation has failed for `most`.
  bool exceeded() const { return exceeded_; }

  // For the allocator. It notes bytes only where it allows them.
  static bool Allows(int64_t bytes) noexcept { return !current_ || current_->Add(bytes); }
  static void NoteRelease(int64_t bytes) noexcept {
    if (current_ != nullptr) current_->held_ -= bytes;
  }

  // Runs code that no exception may pass through.
  static auto Suspended(const auto& work) {
    const Meter paused;
    current_ = nullptr;
    return work();
  }

 private:
  bool Add(int64_t bytes) noexcept;

  static inline thread_local Meter* current_ = nullptr;

  int64_t most_;
  Meter* outer_;
  int64_t held_ = 0, unchecked_ = 0;
  bool exceeded_ = false;
};

// Runs `work`, which gives a Result, under a meter. `limit_name` tells the user where `most` is
// from.
auto Metered(int64_t most, std::string_view limit_name, const auto& work) -> decltype(work()) {
  const Meter meter(most);
  try {
    return work();
  } catch (const std::bad_alloc&) {
    if (!meter.exceeded()) return OutOfHostMemory();
    return Fail(Code::kResourceExhausted, "it needs more than {} MiB of memory ({})", most >> 20,
                limit_name);
  }
}

// The same within the process's limit alone.
auto Metered(const auto& work) { return Metered(INT64_MAX, "", work); }

}  // namespace rondo

#include "kernels/cpu/workers.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <chrono>

#include "base/spin.h"

namespace rondo::cpu {
namespace {

// About what it costs to put a thread to sleep and to wake it.
constexpr std::chrono::microseconds kSpinTime(50);

#if HWY_ARCH_X86
constexpr uint64_t kFlushBits = 0x8040;  // MXCSR's flush-to-zero and denormals-are-zero.
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(mode); }
#else
constexpr uint64_t kFlushBits = 1 << 24;  // FPCR's flush-to-zero.
uint64_t FloatMode() { return __builtin_aarch64_get_fpcr64(); }
void SetFloatMode(uint64_t mode) { __builtin_aarch64_set_fpcr64(mode); }
#endif

}  // namespace

FlushDenormals::FlushDenormals() : before_(FloatMode()) { SetFloatMode(before_ | kFlushBits); }

FlushDenormals::~FlushDenormals() { SetFloatMode(before_); }

Workers::Workers(int count) : seats_(std::max(count, 1) - 1) {
  for (int index = 1; index < count; ++index) {
    threads_.emplace_back(Serve, std::ref(seats_[index - 1]), index);
  }
}

Workers::~Workers() {
  for (Seat& seat : seats_) seat.Tell(State::kStopped);
}

void Workers::Seat::Tell(State news) {
  if (state.exchange(news) == State::kAsleep) state.notify_one();
}

void Workers::Share(int tasks, Job job) {
  for (int index = 1; index < tasks; ++index) {
    seats_[index - 1].job = job;
    seats_[index - 1].Tell(State::kOffered);
  }
  job.call(job.task, 0);
  for (int index = tasks - 1; index > 0; --index) {
    Seat& seat = seats_[index - 1];
    if (seat.state == State::kOffered && seat.Change(State::kOffered, State::kIdle)) {
      job.call(job.task, index);
    }
  }
  for (int index = 1; index < tasks; ++index) {
    while (!SpinUntil([&] { return seats_[index - 1].state != State::kBusy; }, kSpinTime)) {
      std::this_thread::yield();
    }
  }
}

void Workers::Serve(Seat& seat, int index) {
  const FlushDenormals flush;
  while (seat.state != State::kStopped) {
    if (!SpinUntil([&] { return seat.state != State::kIdle; }, kSpinTime)) {
      if (seat.Change(State::kIdle, State::kAsleep)) seat.state.wait(State::kAsleep);
    } else if (seat.Change(State::kOffered, State::kBusy)) {
      seat.job.call(seat.job.task, index);
      seat.state.store(State::kIdle, std::memory_order_release);
    }
  }
}

}  // namespace rondo::cpu

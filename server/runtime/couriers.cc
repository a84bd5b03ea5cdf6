#include "server/runtime/couriers.h"

#include <utility>

namespace rondo {

Couriers::Couriers(int threads) : threads_(threads) {
  for (std::jthread& thread : threads_)
    thread = std::jthread(std::bind_front(&Couriers::Serve, this));
}

void Couriers::Post(std::move_only_function<void()> errand) {
  {
    const std::scoped_lock lock(mutex_);
    errands_.push_back(std::move(errand));
    ++unfinished_;
  }
  posted_.notify_one();
}

void Couriers::Flush() {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return unfinished_ == 0; });
}

void Couriers::FlushUntil(std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  finished_.wait_until(lock, deadline, [&] { return unfinished_ == 0; });
}

void Couriers::Serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [&] { return !errands_.empty(); })) {
    std::move_only_function<void()> errand = std::move(errands_.front());
    errands_.pop_front();
    lock.unlock();
    std::exchange(errand, nullptr)();
    lock.lock();
    if (--unfinished_ == 0) finished_.notify_all();
  }
}

}  // namespace rondo

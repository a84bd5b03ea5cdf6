#include "client/load/load.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "client/load/caller.h"
#include "client/load/tally.h"

namespace rondo::load {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 29;
constexpr int64_t kMaxThreads = 1024;
// That open and end streams. They mostly wait.
constexpr int64_t kSetupThreads = 16;
// A thread wakes no more often than this, and then sends all that is due.
constexpr std::chrono::microseconds kTick(200);
constexpr Seconds kCheckInterval(0.25);
constexpr int kChecksPerSecond = 4;
// How many times its nominal time a warm-up may take.
constexpr int kSlowestWarmUp = 8;

// Calls `work` with each thread's number.
template <typename Work>
auto StartThreads(int64_t count, const Work& work) {
  std::vector<std::future<decltype(work(0))>> threads(count);
  for (int64_t thread = 0; thread < count; ++thread)
    threads[thread] = std::async(std::launch::async, work, thread);
  return threads;
}

// The callers of one load, and the threads that send for them.
class Callers {
 public:
  Callers(const Load& load, int64_t threads)
      : load_(load), count_(load.callers()), threads_(threads), callers_(count_) {}
  Callers(const Callers&) = delete;
  Callers& operator=(const Callers&) = delete;
  ~Callers() {
    const int64_t threads = std::min(kSetupThreads, count_);
    StartThreads(threads, [&](int64_t thread) {
      for (int64_t index = thread; index < count_; index += threads) callers_[index].reset();
    });
  }

  Status Open(const Client& client, const Caller::Values& values) {
    std::atomic<int64_t> next = 0;
    auto threads = StartThreads(std::min(kSetupThreads, count_), [&](int64_t /*thread*/) {
      Status opened;
      for (int64_t index = 0; opened && (index = next++) < count_;) {
        callers_[index] = std::make_unique<Caller>(client, load_, values, index);
        opened = callers_[index]->Open();
      }
      next = count_;
      return opened;
    });
    for (std::future<Status>& thread : threads) RONDO_TRY(thread.get());
    return {};
  }

  // Each message waits for its caller's last, so that no backlog is left.
  Report WarmUp() {
    const Clock::time_point began = Clock::now();
    Tally tally(began, Seconds::max());
    StartThreads(threads_, [&](int64_t thread) {
      return Pace(thread, began, RoundsIn(load_.warm_up), load_.warm_up * kSlowestWarmUp,
                  [&](Caller& caller, Clock::time_point due) {
                    caller.Wait();
                    caller.Send(tally, due);
                  });
    });
    for (const std::unique_ptr<Caller>& caller : callers_) caller->Wait();
    return tally.Read();
  }

  Report Measure(const Observer& observer) {
    const int64_t rounds = RoundsIn(load_.duration), due = rounds * count_;
    observer.began();
    const Clock::time_point began = Clock::now();
    Tally tally(began, load_.p99_limit.value_or(Seconds::max()));
    auto pacers = StartThreads(threads_, [&](int64_t thread) {
      return Pace(thread, began, rounds, load_.interval * rounds + load_.grace,
                  [&](Caller& caller, Clock::time_point at) { caller.Send(tally, at); });
    });
    int64_t sent = 0, checks = 0;
    for (std::future<int64_t>& pacer : pacers) {
      while (pacer.wait_for(kCheckInterval) == std::future_status::timeout) {
        if (HasMissedLimit(tally, began, due)) given_up_ = true;
        if (++checks % kChecksPerSecond > 0) continue;
        Report so_far = tally.Read();
        so_far.due = due;
        observer.each_second(so_far);
      }
      sent += pacer.get();
    }
    int64_t resumptions = 0, shared = 0;
    for (const std::unique_ptr<Caller>& caller : callers_) {
      caller->Wait();
      if (const std::optional<Stream>& stream = caller->stream()) {
        resumptions += stream->resumptions();
        shared += stream->uses_shared_memory() ? 1 : 0;
      }
    }
    observer.ended();
    Report report = tally.Read();
    report.due = due;
    report.sent = sent;
    report.resumptions = resumptions;
    report.shared_streams = shared;
    return report;
  }

 private:
  int64_t RoundsIn(Seconds time) const {
    return std::max<int64_t>(std::llround(time / load_.interval), 1);
  }

  // Returns how many messages the thread has sent, in `longest` at most.
  int64_t Pace(int64_t thread, Clock::time_point began, int64_t rounds, Seconds longest,
               const auto& send) {
    Clock::time_point woken = began - kTick;
    int64_t sent = 0;
    for (int64_t round = 0; round < rounds; ++round) {
      for (int64_t index = thread; index < count_; index += threads_, ++sent) {
        const auto due = began + std::chrono::round<Clock::duration>(
                                     load_.interval * (round * count_ + index) / count_);
        Clock::time_point now = Clock::now();
        if (now < due) {
          woken = std::max(due, woken + kTick);
          std::this_thread::sleep_until(woken);
          now = Clock::now();
        }
        if (given_up_ || now - began > longest) return sent;
        send(*callers_[index], due);
      }
    }
    return sent;
  }

  // Whether more than 1% of all `due` messages are late already, with or without a reply.
  bool HasMissedLimit(Tally& tally, Clock::time_point began, int64_t due) const {
    if (!load_.p99_limit) return false;
    const double rounds = (Clock::now() - began - *load_.p99_limit) / load_.interval;
    const int64_t overdue =
        std::min(static_cast<int64_t>(rounds * static_cast<double>(count_)), due);
    const Tally::Counts counts = tally.Count();
    return std::max(counts.late, overdue - counts.timely) > due / 100;
  }

  const Load& load_;
  const int64_t count_, threads_;
  std::vector<std::unique_ptr<Caller>> callers_;
  std::atomic<bool> given_up_ = false;
};

}  // namespace

Result<Tensor> RandomTensor(const Shape& shape, DType type) {
  if (Elements(shape) > kMaxElements) {
    return Invalid("a tensor of {} fits no message", ShapeText(shape));
  }
  std::vector<float> values(Elements(shape));
  std::minstd_rand random(Elements(shape));
  std::ranges::generate(values,
                        [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
  return Tensor::FromFloats(shape, values, type);
}

Result<Report> Run(const Client& client, const Load& load, const Observer& observer) {
  const int64_t count = load.callers();
  const int64_t threads =
      load.method == Method::kStream
          ? std::clamp<int64_t>(std::thread::hardware_concurrency() / 4, 1, count)
          : count;
  if (threads > kMaxThreads) {
    return Invalid("{} callers would need a thread each, and the most is {}; raise the batch",
                   count, kMaxThreads);
  }
  RONDO_ASSIGN(const v1::ModelInfo model, client.FindModel(load.model));
  RONDO_ASSIGN(const Caller::Values values, Caller::Values::For(load, model));
  Callers callers(load, threads);
  RONDO_TRY(callers.Open(client, values));
  const Report warmed = load.warm_up > Seconds::zero() ? callers.WarmUp() : Report();
  Report report = callers.Measure(observer);
  report.failed += warmed.failed;
  if (warmed.first_error) report.first_error = warmed.first_error;
  return report;
}

}  // namespace rondo::load

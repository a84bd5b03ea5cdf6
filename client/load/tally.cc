#include "client/load/tally.h"

#include <algorithm>
#include <atomic>
#include <utility>

namespace rondo::load {
namespace {

size_t ThreadNumber() {
  static std::atomic<size_t> threads = 0;
  thread_local const size_t number = threads++;
  return number;
}

}  // namespace

void Tally::Add(Clock::time_point due, int64_t steps, Result<v1::Execution> served) {
  const Clock::time_point now = Clock::now();
  const Seconds latency = now - due;
  Share& share = shares_[ThreadNumber() % shares_.size()];
  const std::scoped_lock lock(share.mutex);
  ++(served && latency <= limit_ ? share.counts.timely : share.counts.late);
  if (!share.report) share.report = std::make_unique<Report>();
  Report& report = *share.report;
  report.elapsed = now - began_;
  if (!served) {
    if (report.failed++ > 0) return;
    report.first_error = served.error();
    share.first_failure = now;
    return;
  }
  report.steps += steps;
  report.latency.Add(latency.count());
  report.queue.Add(served->queue_seconds());
  report.compute.Add(served->compute_seconds());
  report.batch_size.Add(static_cast<double>(served->batch_size()));
  report.last = *std::move(served);
}

Tally::Counts Tally::Count() {
  Counts all;
  for (Share& share : shares_) {
    const std::scoped_lock lock(share.mutex);
    all.timely += share.counts.timely;
    all.late += share.counts.late;
  }
  return all;
}

Report Tally::Read() {
  Report all;
  Clock::time_point first_failure = Clock::time_point::max();
  for (Share& share : shares_) {
    const std::scoped_lock lock(share.mutex);
    if (!share.report) continue;
    const Report& own = *share.report;
    if (own.first_error && share.first_failure < first_failure) {
      all.first_error = own.first_error;
      first_failure = share.first_failure;
    }
    if (own.latency.count() > 0 && (all.latency.count() == 0 || own.elapsed > all.elapsed))
      all.last = own.last;
    all.elapsed = std::max(all.elapsed, own.elapsed);
    all.failed += own.failed;
    all.steps += own.steps;
    for (const auto values :
         {&Report::latency, &Report::queue, &Report::compute, &Report::batch_size})
      (all.*values).Add(own.*values);
  }
  return all;
}

}  // namespace rondo::load

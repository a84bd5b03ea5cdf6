#include "server/runtime/running_batch.h"

#include <algorithm>
#include <new>

namespace rondo {

double WorkOf(const Call& call) {
  return static_cast<double>((call.tokens + 1) * (call.pass == Pass::kForward ? 1 : 3));
}

bool Stepper::Step(Backend& backend) try {
  if (at_) {
    ++*at_;
  } else {
    at_ = work_.begin();
  }
  return *at_ != std::default_sentinel;
} catch (const std::bad_alloc&) {
  return backend.Record(OutOfHostMemory());
}

RunningBatch::RunningBatch(Jobs jobs) : jobs_(std::move(jobs)), replies_(jobs_.size()) {
  calls_.reserve(jobs_.size());
  for (const Job& job : jobs_) {
    calls_.push_back(&job.call);
    sequences_ += job.call.batch();
    work_ += WorkOf(job.call);
  }
}

bool RunningBatch::Launch(Backend& backend) try {
  if (calls_[0]->staged && loaded().runner().Launch(calls_)) return true;
  for (Job& job : jobs_) job.call.staged.reset();
  stepper_.emplace(loaded().runner().Run(calls_, replies_));
  return false;
} catch (const std::bad_alloc&) {
  backend.Record(OutOfHostMemory());
  return false;
}

bool RunningBatch::IsShort(int64_t window_work) const {
  return jobs_.front().size < Job::kFirstLongSize &&
         work_ * static_cast<double>(jobs_.front().call.work) <= static_cast<double>(window_work);
}

bool RunningBatch::abandoned() const {
  return std::ranges::all_of(jobs_, [](const Job& job) { return job.abandoned(); });
}

std::vector<Result<Outcome>> RunningBatch::End(const Status& status, std::string_view device) {
  stepper_.reset();
  const Clock::time_point ended = Clock::now();
  const Seconds compute_time = ended - began_;
  const int64_t version = loaded().model().version;
  const std::string_view kernel = loaded().runner().KernelFor(calls_);
  std::vector<Result<Outcome>> outcomes;
  outcomes.reserve(jobs_.size());
  const auto counted = std::make_shared<std::atomic_flag>();
  for (auto [job, reply] : std::views::zip(jobs_, replies_)) {
    const bool row_fails_call = !reply.failed_rows.empty() && !job.call.rows_fail_alone;
    if (!status || row_fails_call) {
      outcomes.emplace_back(std::unexpect, status ? reply.failed_rows[0].second : status.error());
      continue;
    }
    outcomes.emplace_back(
        Outcome{std::move(reply), device, kernel, sequences_,
                began_ - job.queued - job.preparation_time, compute_time + job.preparation_time,
                counted, std::move(job.lease), began_, ended, job.preparation_time, version});
  }
  return outcomes;
}

}  // namespace rondo

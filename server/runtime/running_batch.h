// A batch that has begun, from pause to pause.
#pragma once

#include <cstdint>
#include <optional>
#include <ranges>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/backend.h"
#include "server/runtime/job.h"

namespace rondo {

// In tokens of a forward pass, roughly.
double WorkOf(const Call& call);

// A coroutine of a back end's operations.
class Stepper {
 public:
  explicit Stepper(Resumable work) : work_(std::move(work)) {}

  // Runs to the next pause, and returns whether there is more.
  bool Step(Backend& backend);

 private:
  Resumable work_;
  std::optional<std::ranges::iterator_t<Resumable>> at_;
};

// It belongs to its device's thread.
class RunningBatch {
 public:
  explicit RunningBatch(Jobs jobs);

  LoadedModel& loaded() const { return *jobs_.front().loaded; }
  int64_t sequences() const { return sequences_; }
  double work() const { return work_; }
  // Whether all of it takes about one window at most.
  bool IsShort(int64_t window_work) const;
  // For one that has waited on the device behind another.
  void NoteBeginning() { began_ = Clock::now(); }
  Clock::time_point began() const { return began_; }
  Seconds age() const { return Clock::now() - began_; }
  bool abandoned() const;

  // Comes first. Returns whether it has issued the whole batch, whose calls are staged.
  bool Launch(Backend& backend);
  // Otherwise, as Stepper's.
  bool Step(Backend& backend) { return stepper_ && stepper_->Step(backend); }

  // Ends the run, and lets go of the device's memory. `status` is how the run went.
  std::vector<Result<Outcome>> End(const Status& status, std::string_view device);
  // After End.
  Jobs TakeJobs() { return std::move(jobs_); }

 private:
  Jobs jobs_;
  std::vector<const Call*> calls_;
  std::vector<Reply> replies_;
  int64_t sequences_ = 0;
  double work_ = 0;
  Clock::time_point began_ = Clock::now();
  std::optional<Stepper> stepper_;
};

}  // namespace rondo

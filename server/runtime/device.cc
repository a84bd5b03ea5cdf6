#include "server/runtime/device.h"

#include <algorithm>
#include <future>
#include <new>
#include <optional>
#include <ranges>
#include <utility>

namespace rondo {
namespace {

// A job moves its tensors in about this much for each window that its lane stands for.
constexpr int64_t kWindowBytes = int64_t{4} << 20;
// A lone reply up to this size is sent sooner than a reply thread wakes.
constexpr int64_t kQuickReplyBytes = int64_t{64} << 10;
// Past either, a reply thread's task takes far longer than waking another does.
constexpr size_t kRepliesPerTask = 16;
constexpr int64_t kTaskBytes = int64_t{128} << 10;

// In tokens of a forward pass, roughly.
double WorkOf(const Call& call) {
  return static_cast<double>((call.tokens + 1) * (call.pass == Pass::kForward ? 1 : 3));
}

// A coroutine of a back end's operations, from pause to pause.
class Stepper {
 public:
  explicit Stepper(Resumable work) : work_(std::move(work)) {}

  // Returns whether there is more.
  bool Step(Backend& backend) try {
    if (at_) {
      ++*at_;
    } else {
      at_ = work_.begin();
    }
    return *at_ != std::default_sentinel;
  } catch (const std::bad_alloc&) {
    return backend.Record(OutOfHostMemory());
  }

 private:
  Resumable work_;
  std::optional<std::ranges::iterator_t<Resumable>> at_;
};

}  // namespace

// A batch that has begun.
class Device::Running {
 public:
  explicit Running(std::vector<Job> batch) : jobs(std::move(batch)), replies(jobs.size()) {
    for (const Job& job : jobs) {
      calls_.push_back(&job.call);
      sequences += job.call.batch();
      work += WorkOf(job.call);
    }
    stepper_ = std::make_unique<Stepper>(jobs[0].loaded->runner().Run(calls_, replies));
  }

  // Does the next window's work, and returns whether there is more.
  bool Step(Backend& backend) { return stepper_->Step(backend); }

  std::string_view kernel() const { return jobs[0].loaded->runner().KernelFor(calls_); }

  // Lets go of the calls' tensors and of the device's memory.
  void Drop() { stepper_.reset(); }

  std::vector<Job> jobs;
  std::vector<Reply> replies;
  int64_t sequences = 0;
  double work = 0;
  const Clock::time_point began = Clock::now();

 private:
  std::vector<const Call*> calls_;
  std::unique_ptr<Stepper> stepper_;
};

Device::Device(Options options)
    : options_(std::move(options)),
      reply_pool_(options_.reply_threads),
      thread_(&Device::Serve, this) {}

Result<std::unique_ptr<Device>> Device::Start(const Opener& open, Options options) {
  std::unique_ptr<Device> device(new Device(std::move(options)));
  RONDO_TRY(device->RunOnThread([&]() -> Status {
    RONDO_ASSIGN(device->backend_, open());
    return {};
  }));
  return device;
}

Device::~Device() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_one();
}

Result<std::unique_ptr<LoadedModel>> Device::Load(std::shared_ptr<const Model> model,
                                                  const RunnerMaker& make) {
  std::unique_ptr<ModelRunner> runner;
  const Status compiled = Perform([&] { runner = make(*backend_, *model); }).and_then([&] {
    return WithinMemory([&] { return runner->Compile(); });
  });
  std::unique_ptr<Stepper> loading;
  std::unique_ptr<LoadedModel> loaded;
  while (!loaded) {
    RONDO_TRY(RunOnThread([&]() -> Status {
      if (!compiled) {
        runner.reset();
        return compiled;
      }
      if (!loading) loading = std::make_unique<Stepper>(runner->Load());
      const bool more = loading->Step(*backend_);
      Status status = backend_->Finish();
      if (status && more) return status;
      loading.reset();
      if (status) loaded = std::make_unique<LoadedModel>(*this, model, std::move(runner));
      runner.reset();
      return status;
    }));
  }
  return loaded;
}

Status Device::Perform(const std::function<void()>& work) {
  return RunOnThread([&] {
    try {
      work();
    } catch (const std::bad_alloc&) {
      backend_->Record(OutOfHostMemory());
    }
    return backend_->Finish();
  });
}

void Device::Dispose(std::unique_ptr<KeptPass> pass) {
  if (pass) Post([pass = std::move(pass)] {});
}

void Device::Trim() {
  Post([this] {
    if (jobs_ + sequences_ == 0) backend_->pool().Trim();
  });
}

void Device::Post(std::move_only_function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

Status Device::RunOnThread(std::move_only_function<Status()> task) {
  std::packaged_task<Status()> packaged(std::move(task));
  std::future<Status> status = packaged.get_future();
  Post(std::move(packaged));
  return status.get();
}

std::unexpected<Error> Device::Full(std::string_view flag) const {
  return Fail(Code::kResourceExhausted,
              "{} is full, with {} sequences, {} requests and {} MiB ({}); retry later", name(),
              sequences_.load(), jobs_.load(), bytes_ >> 20, flag);
}

Status Device::health() const {
  const std::scoped_lock lock(mutex_);
  return health_;
}

std::optional<int64_t> Device::pulse() const {
  const std::scoped_lock lock(mutex_);
  return idle_ ? std::nullopt : std::optional(pulse_.load());
}

Status Device::CheckRoom(size_t lane, Clock::time_point now) {
  if (jobs_ >= options_.max_jobs) return Full("--max-queue");
  if (backlogs_[lane].Overflows(options_.max_backlog, now)) return Full("--max-queue-seconds");
  return {};
}

Status Device::AddSequence() {
  const std::scoped_lock lock(mutex_);
  RONDO_TRY(CheckRoom(0, Clock::now()));
  if (sequences_ >= options_.max_sequences) return Full("--max-sequences");
  ++sequences_;
  return {};
}

Status Device::Submit(Job job) {
  Device& device = job.loaded->device();
  return device.Admit(std::move(job));
}

Result<Outcome> Device::Await(Call call, std::shared_ptr<LoadedModel> loaded) {
  std::promise<Result<Outcome>> promise;
  std::future<Result<Outcome>> future = promise.get_future();
  RONDO_TRY(Submit(
      {.call = std::move(call),
       .done = [promise = std::move(promise)](
                   Result<Outcome> outcome) mutable { promise.set_value(std::move(outcome)); },
       .loaded = std::move(loaded)}));
  return future.get();
}

Status Device::Admit(Job job) {
  job.queued = Clock::now();
  Preparer& preparer = job.loaded->preparer_;
  RONDO_ASSIGN(const bool ready, job.loaded->runner().Ready(job.call));
  if (!ready) RONDO_TRY(preparer.Start());
  job.lane = LaneOf(job);
  std::unique_lock lock(mutex_);
  RONDO_TRY(Reserve(job));
  if (ready) {
    Enqueue(std::move(job));
    lock.unlock();
    changed_.notify_one();
  } else {
    ++preparing_;
    preparer.Post([this, job = std::move(job)]() mutable { Prepare(std::move(job)); });
  }
  return {};
}

Status Device::Reserve(const Job& job) {
  if (job.call.stream_rows.empty()) RONDO_TRY(CheckRoom(job.lane, job.queued));
  if (jobs_ > 0 && bytes_ + job.call.bytes > options_.max_bytes) return Full("--max-queue-bytes");
  ++jobs_;
  bytes_ += job.call.bytes;
  return {};
}

void Device::Enqueue(Job job) {
  job.cost = job.loaded->costs_[job.lane].Of(WorkOf(job.call));
  backlogs_[job.lane].Add(job.cost, job.queued);
  Batcher& lane = lanes_[job.lane];
  lane.Push(std::move(job));
}

void Device::Prepare(Job job) {
  const Clock::time_point began = Clock::now();
  const Status prepared = job.abandoned() ? Abandoned() : WithinMemory([&] {
    return job.loaded->runner().Prepare(job.call, job.abandoned);
  });
  job.preparation_time = Clock::now() - began;
  job.lane = LaneOf(job);
  const std::scoped_lock lock(mutex_);
  --preparing_;
  if (prepared) {
    Enqueue(std::move(job));
  } else {
    backlogs_[job.lane].Add(job.cost, job.queued);
    std::vector<Job> jobs;
    jobs.push_back(std::move(job));
    tasks_.emplace_back([this, jobs = std::move(jobs), error = prepared.error()]() mutable {
      Complete(std::move(jobs), std::vector<Result<Outcome>>(1, std::unexpected(error)));
    });
  }
  changed_.notify_one();
}

size_t Device::LaneOf(const Job& job) const {
  const Call& call = job.call;
  const int64_t window_work = std::max<int64_t>(backend_->traits().window_work, 1);
  const int64_t tokens = std::max<int64_t>(window_work / call.work, 1);
  int64_t more_windows =
      std::max({(call.steps - 1) / Layer::kMaxSteps, (call.tokens - 1) / tokens,
                call.tokens > 0 ? (call.work - 1) / window_work : 0, call.bytes / kWindowBytes});
  size_t lane = 0;
  for (; more_windows > 0 && lane + 1 < kLanes; more_windows /= 8) ++lane;
  return lane;
}

bool Device::HasWork() const {
  return !tasks_.empty() || !std::ranges::all_of(lanes_, &Batcher::empty) ||
         std::ranges::any_of(running_, [](auto& batch) { return batch != nullptr; });
}

void Device::Serve() {
  Clock::duration last_window{};
  while (AwaitWork()) {
    RunTasks();
    DropAbandoned();
    RunShortJobs(last_window);
    last_window = RunLongWindow();
  }
  backend_.reset();
}

bool Device::AwaitWork() {
  std::unique_lock lock(mutex_);
  idle_ = true;
  changed_.wait(lock, [&] { return HasWork() || (stopping_ && preparing_ == 0); });
  idle_ = false;
  ++pulse_;
  if (HasWork()) return true;
  // A reply may let go of a loaded model, or submit its stream's next job.
  lock.unlock();
  reply_pool_.Flush();
  lock.lock();
  return HasWork() || preparing_ > 0;
}

void Device::RunTasks() {
  std::unique_lock lock(mutex_);
  std::vector<std::move_only_function<void()>> tasks = std::exchange(tasks_, {});
  lock.unlock();
  for (auto& task : tasks) {
    std::exchange(task, nullptr)();
    ++pulse_;
  }
}

void Device::DropAbandoned() {
  std::vector<Job> abandoned;
  std::unique_lock lock(mutex_);
  for (Batcher& lane : lanes_) lane.TakeAbandoned(abandoned);
  lock.unlock();
  if (const size_t count = abandoned.size(); count > 0) {
    Complete(std::move(abandoned), std::vector<Result<Outcome>>(count, Abandoned()));
  }
}

// A stream's next message becomes a job only once its last is answered. With one batch between two
// long windows, it would fall further behind at each.
void Device::RunShortJobs(Clock::duration time) {
  const Clock::time_point until = Clock::now() + time;
  while (Advance(0) && Clock::now() < until) reply_pool_.FlushUntil(until);
}

Clock::duration Device::RunLongWindow() {
  const Clock::time_point began = Clock::now();
  for (size_t tried = 1; tried < kLanes; ++tried) {
    last_long_lane_ = last_long_lane_ % (kLanes - 1) + 1;
    if (Advance(last_long_lane_)) return Clock::now() - began;
  }
  return {};
}

bool Device::Advance(size_t lane) {
  std::unique_ptr<Running>& running = running_[lane];
  if (!running) {
    std::unique_lock lock(mutex_);
    std::vector<Job> jobs = lanes_[lane].Take();
    lock.unlock();
    if (jobs.empty()) return false;
    running = std::make_unique<Running>(std::move(jobs));
    options_.on_batch(*this, running->jobs[0].loaded->model(), running->sequences);
  }
  bool more = false;
  do {
    ++pulse_;
    more = running->Step(*backend_);
  } while (more && lane == 0 && backend_->ok());
  Status status = backend_->Finish();
  if (!status && backend_->broken()) {
    status.error().code = Code::kUnavailable;  // So that callers go to another replica.
    const std::scoped_lock lock(mutex_);
    if (health_) health_ = status;
  }
  if (status && more) {
    if (!std::ranges::all_of(running->jobs, [](Job& job) { return job.abandoned(); })) return true;
    status = Abandoned();
  }
  End(lane, *running, status);
  running.reset();
  return true;
}

void Device::End(size_t lane, Running& running, const Status& status) {
  running.Drop();
  if (!status && running.jobs.size() > 1 &&
      (status.error().code == Code::kResourceExhausted ||
       status.error().code == Code::kInvalidArgument)) {
    // No job should fail for its neighbours' sake.
    const std::scoped_lock lock(mutex_);
    for (Job& job : running.jobs | std::views::reverse) {
      job.alone = true;
      lanes_[lane].PushFirst(std::move(job));
    }
    return;
  }
  const Seconds compute_time = Clock::now() - running.began;
  if (status) {
    const std::scoped_lock lock(mutex_);
    running.jobs[0].loaded->costs_[lane].Note(running.work, compute_time);
  }
  const std::string_view kernel = running.kernel();
  std::vector<Result<Outcome>> outcomes;
  outcomes.reserve(running.jobs.size());
  const auto counted = std::make_shared<std::atomic_flag>();
  for (auto [job, reply] : std::views::zip(running.jobs, running.replies)) {
    const bool row_fails_call = !reply.failed_rows.empty() && !job.call.rows_fail_alone;
    if (!status || row_fails_call) {
      outcomes.emplace_back(std::unexpect, status ? reply.failed_rows[0].second : status.error());
      continue;
    }
    outcomes.emplace_back(Outcome{std::move(reply), name(), kernel, running.sequences,
                                  running.began - job.queued - job.preparation_time,
                                  compute_time + job.preparation_time, counted});
  }
  Complete(std::move(running.jobs), std::move(outcomes));
}

void Device::Complete(std::vector<Job> jobs, std::vector<Result<Outcome>> outcomes) {
  std::unique_lock lock(mutex_);
  for (const Job& job : jobs) {
    bytes_ -= job.call.bytes;
    backlogs_[job.lane].Remove(job.cost);
  }
  const int64_t others = jobs_ -= std::ssize(jobs);
  lock.unlock();
  if (others == 0 && jobs.size() == 1 && jobs[0].call.bytes <= kQuickReplyBytes) {
    return jobs[0].done(std::move(outcomes[0]));
  }
  for (size_t next = 0; next < jobs.size();) {
    std::vector<std::pair<Job, Result<Outcome>>> replies;
    for (int64_t bytes = 0;
         next < jobs.size() && replies.size() < kRepliesPerTask && bytes < kTaskBytes; ++next) {
      bytes += jobs[next].call.bytes;
      replies.emplace_back(std::move(jobs[next]), std::move(outcomes[next]));
    }
    reply_pool_.Post([replies = std::move(replies)]() mutable {
      for (auto& [job, outcome] : replies) job.done(std::move(outcome));
    });
  }
}

}  // namespace rondo

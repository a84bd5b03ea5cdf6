#include "server/runtime/device.h"

#include <algorithm>
#include <future>
#include <new>
#include <optional>
#include <ranges>
#include <tuple>
#include <utility>

#include "base/spin.h"
#include "kernels/turn.h"
#include "server/model/audio_chunks.h"
#include "server/runtime/replies.h"

namespace rondo {
namespace {

constexpr std::chrono::milliseconds kTurn(2);
// With one more than runs, the device never waits for its thread.
constexpr size_t kMostLaunched = 2;

Status MakeReady(Job& job) {
  ModelRunner& runner = job.loaded->runner();
  if (HasLongAudio(job.call)) {
    if (!job.call.audio->ResampleLong(job.abandoned)) return Abandoned();
    RONDO_ASSIGN(const bool ready, runner.Ready(job.call));
    if (ready) return {};
  }
  return runner.Prepare(job.call, job.abandoned);
}

}  // namespace

Device::Device(Options options)
    : options_(std::move(options)),
      bytes_(options_.max_bytes),
      reply_pool_(options_.reply_threads, options_.spin),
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
  const auto lock = Lock();
  stopping_ = true;
  changed_.notify_one();
}

Result<std::unique_ptr<LoadedModel>> Device::Load(std::shared_ptr<const Model> model,
                                                  const RunnerMaker& make) {
  std::unique_ptr<ModelRunner> runner;
  std::unique_ptr<LoadedModel> loaded;
  const Status status =
      Perform([&] { runner = make(*backend_, *model); })
          .and_then([&] { return Metered([&] { return runner->Compile(); }); })
          .and_then([&] { return PerformInTurns([&] { return runner->Load(); }); })
          .and_then([&] {
            return Perform(
                [&] { loaded = std::make_unique<LoadedModel>(*this, model, std::move(runner)); });
          });
  if (status) return loaded;
  std::ignore = Perform([&] { runner.reset(); });
  return std::unexpected(status.error());
}

Status Device::PerformInTurns(const std::function<Resumable()>& work,
                              std::optional<Clock::duration> length) {
  std::unique_ptr<Stepper> stepper;
  do {
    RONDO_TRY(RunOnThread([&] {
      const Turn turn(length ? Clock::now() + *length : Clock::time_point::max());
      if (!stepper) stepper = std::make_unique<Stepper>(work());
      const bool more = stepper->Step(*backend_);
      Status status = backend_->Finish();
      if (!status || !more) stepper.reset();
      return status;
    }));
  } while (stepper);
  return {};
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

void Device::Trim(bool even_if_busy) {
  Post([=, this] {
    if (even_if_busy || jobs_ + sequences_ == 0) backend_->pool().Trim();
  });
}

void Device::Forget(const LoadedModel* loaded) {
  const auto lock = Lock();
  lanes_.Forget(loaded);
}

std::unique_lock<std::mutex> Device::Lock() const { return LockBriefly(mutex_, options_.spin); }

void Device::Post(std::move_only_function<void()> task) {
  const auto lock = Lock();
  tasks_.push_back(std::move(task));
  NoteNews();
}

void Device::NoteNews() {
  news_ = true;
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
              sequences_.load(), jobs_.load(), bytes_.bytes() >> 20, flag);
}

Status Device::health() const {
  const auto lock = Lock();
  return health_;
}

std::optional<int64_t> Device::pulse() const {
  const auto lock = Lock();
  return idle_ ? std::nullopt : std::optional(pulse_.load());
}

Status Device::CheckRoom(Lane& lane, Clock::time_point now) {
  if (jobs_ >= options_.max_jobs) return Full("--max-queue");
  if (lane.backlog.Overflows(options_.max_backlog, now)) return Full("--max-queue-seconds");
  return {};
}

Status Device::AddSequence(const LoadedModel& loaded) {
  const auto lock = Lock();
  const Clock::time_point now = Clock::now();
  for (size_t size = 0; size <= Lanes::kLastSize; ++size)
    RONDO_TRY(CheckRoom(lanes_.Of(&loaded, /*live=*/true, size), now));
  if (sequences_ >= options_.max_sequences) return Full("--max-sequences");
  ++sequences_;
  return {};
}

Status Device::Submit(Job job) {
  Device& device = job.loaded->device();
  Jobs one;
  one.push_back(std::move(job));
  return device.Admit(std::move(one));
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

Status Device::Admit(Jobs one) {
  Job& job = one.front();
  job.queued = Clock::now();
  Preparer& preparer = job.loaded->preparer_;
  RONDO_ASSIGN(const bool ready,
               HasLongAudio(job.call) ? false : job.loaded->runner().Ready(job.call));
  if (!ready) RONDO_TRY(preparer.Start());
  job.size = Lanes::SizeOf(job.call, backend_->traits().window_work);
  RONDO_TRY(LeaseBytes(job));
  if (ready) job.loaded->runner().Stage(job.call);
  std::unique_lock lock = Lock();
  if (job.call.stream_rows.empty()) RONDO_TRY(CheckRoom(LaneOf(job), job.queued));
  ++jobs_;
  if (ready) {
    Enqueue(std::move(one));
    news_ = true;
    lock.unlock();
    changed_.notify_one();
  } else {
    ++preparing_;
    preparer.Post([this, one = std::move(one)]() mutable { Prepare(std::move(one)); });
  }
  return {};
}

Status Device::LeaseBytes(Job& job) {
  if (job.lease && job.lease->bytes() >= job.call.bytes) return {};
  const bool idle = jobs_ == (std::exchange(job.lease, nullptr) ? 1 : 0);
  RONDO_ASSIGN(job.lease, bytes_.Take(job.call.bytes, job.unwritten_bytes, idle));
  return job.lease ? Status() : Full("--max-queue-bytes");
}

Lane& Device::LaneOf(const Job& job) {
  return lanes_.Of(job.loaded.get(), !job.call.stream_rows.empty(), job.size);
}

void Device::Enqueue(Jobs one) {
  Job& job = one.front();
  Lane& lane = LaneOf(job);
  job.cost = job.loaded->costs_[job.size].Of(WorkOf(job.call));
  lane.backlog.Add(job.cost, job.queued);
  lane.waiting.Push(std::move(one));
  lanes_.Wake(lane);
}

void Device::Prepare(Jobs one) {
  Job& job = one.front();
  const Clock::time_point began = Clock::now();
  Status prepared = job.abandoned() ? Abandoned() : Metered([&] { return MakeReady(job); });
  if (prepared) prepared = LeaseBytes(job);  // Only now is the reply's size known.
  job.preparation_time = Clock::now() - began;
  job.size = Lanes::SizeOf(job.call, backend_->traits().window_work);
  const auto lock = Lock();
  --preparing_;
  if (prepared) {
    Enqueue(std::move(one));
  } else {
    LaneOf(job).backlog.Add(job.cost, job.queued);
    tasks_.emplace_back([this, jobs = std::move(one), error = prepared.error()]() mutable {
      Complete(std::move(jobs), std::vector<Result<Outcome>>(1, std::unexpected(error)));
    });
  }
  NoteNews();
}

void Device::Serve() {
  while (AwaitWork()) {
    RunTasks();
    DropAbandoned();
    TakeTurn();
  }
  backend_.reset();
}

bool Device::AwaitWork() {
  while (!launched_.empty() && (launched_.size() == kMostLaunched || !news_))
    AwaitLaunched(/*until_news=*/launched_.size() < kMostLaunched);
  SpinUntil([&] { return news_.load(); }, options_.spin);
  const auto has_work = [&] { return !tasks_.empty() || !lanes_.idle() || !launched_.empty(); };
  std::unique_lock lock = Lock();
  idle_ = true;
  changed_.wait(lock, [&] { return has_work() || (stopping_ && preparing_ == 0); });
  idle_ = false;
  ++pulse_;
  if (has_work()) return true;
  // A reply may let go of a loaded model, or submit its stream's next job.
  lock.unlock();
  reply_pool_.Flush();
  lock = Lock();
  return has_work() || preparing_ > 0;
}

void Device::RunTasks() {
  std::unique_lock lock = Lock();
  std::vector<std::move_only_function<void()>> tasks = std::exchange(tasks_, {});
  lock.unlock();
  for (auto& task : tasks) {
    while (!launched_.empty()) AwaitLaunched(/*until_news=*/false);
    std::exchange(task, nullptr)();
    ++pulse_;
  }
}

void Device::DropAbandoned() {
  std::unique_lock lock = Lock();
  Jobs abandoned = lanes_.TakeAbandoned();
  lock.unlock();
  if (const size_t count = abandoned.size(); count > 0) {
    Complete(std::move(abandoned), std::vector<Result<Outcome>>(count, Abandoned()));
  }
}

void Device::TakeTurn() {
  std::unique_lock lock = Lock();
  Lane* lane = lanes_.Next();
  if (lane == nullptr) {
    news_ = !tasks_.empty();
    return;
  }
  if (!launched_.empty() && (lane->running || !lane->waiting.oldest().call.staged)) {
    lock.unlock();
    return AwaitLaunched(/*until_news=*/false);
  }
  Jobs jobs = lane->running ? Jobs() : lane->waiting.Take();
  lock.unlock();
  const Clock::time_point began = Clock::now();
  if (!jobs.empty()) {
    lane->running = std::make_unique<RunningBatch>(std::move(jobs));
    const bool launched = lane->running->Launch(*backend_);
    const int64_t mark = launched ? backend_->Mark() : 0;
    options_.on_batch(*this, lane->running->loaded().model(), lane->running->sequences());
    if (launched && backend_->ok()) {
      launched_.push_back({lane, std::move(lane->running), mark});
      lock = Lock();
      return lanes_.Charge(*lane, {});
    }
  }
  if (const std::optional<Status> status = Advance(*lane->running, began + kTurn)) {
    return End(*lane, std::move(lane->running), *status, began);
  }
  last_paused_turn_ = Clock::now() - began;
  lock = Lock();
  lanes_.Charge(*lane, last_paused_turn_);
}

void Device::AwaitLaunched(bool until_news) {
  while (!backend_->Reached(launched_.front().mark)) {
    if (until_news && news_) return;
  }
  ++pulse_;
  Launched ended = std::move(launched_.front());
  launched_.pop_front();
  if (!launched_.empty()) launched_.front().batch->NoteBeginning();
  // Only a device that has failed for good fails what it has launched.
  const Clock::time_point began = ended.batch->began();
  End(*ended.lane, std::move(ended.batch), backend_->ok() ? Status() : Finish(), began);
}

Status Device::Finish() {
  Status status = backend_->Finish();
  if (!status && backend_->broken()) {
    status.error().code = Code::kUnavailable;  // So that callers go to another replica.
    const auto lock = Lock();
    if (health_) health_ = status;
  }
  return status;
}

std::optional<Status> Device::Advance(RunningBatch& batch, Clock::time_point until) {
  const Turn turn(until);
  // A GPU runs behind its thread, so only a short batch goes past a pause without waiting for it.
  const bool is_short = batch.IsShort(backend_->traits().window_work);
  bool more = false;
  do {
    ++pulse_;
    more = batch.Step(*backend_);
  } while (more && is_short && backend_->ok() && !Turn::IsOver());
  Status status = Finish();
  if (!status || !more) return status;
  return batch.abandoned() ? std::optional<Status>(Abandoned()) : std::nullopt;
}

void Device::End(Lane& lane, std::unique_ptr<RunningBatch> batch, const Status& status,
                 Clock::time_point turn_began) {
  std::vector<Result<Outcome>> outcomes = batch->End(status, name());
  Jobs jobs = batch->TakeJobs();
  // No job should fail for its neighbours' sake.
  const bool again = !status && jobs.size() > 1 &&
                     (status.error().code == Code::kResourceExhausted ||
                      status.error().code == Code::kInvalidArgument);
  std::unique_lock lock = Lock();
  if (status) jobs.front().loaded->costs_[jobs.front().size].Note(batch->work(), batch->age());
  if (again) {
    for (Job& job : jobs) {
      job.alone = true;
      job.call.staged.reset();  // A launch takes memory for the largest batch.
    }
    lane.waiting.PushFirst(std::exchange(jobs, {}));
    lanes_.Wake(lane);
    news_ = true;
  }
  lanes_.Charge(lane, Clock::now() - turn_began);
  // A stream's next message becomes a job only once its last is answered. With one batch between
  // two long turns, it would fall further behind at each.
  const bool awaits_next = lane.live && lane.waiting.empty() && lanes_.HasPausedBatch();
  lock.unlock();
  if (again) return;
  Complete(std::move(jobs), std::move(outcomes));  // The lane may go with its model now.
  if (!awaits_next) return;
  const Clock::time_point began = Clock::now();
  reply_pool_.FlushUntil(began + last_paused_turn_);
  last_paused_turn_ -= std::min(Clock::now() - began, last_paused_turn_);
}

void Device::Complete(Jobs jobs, std::vector<Result<Outcome>> outcomes) {
  std::unique_lock lock = Lock();
  for (Job& job : jobs) {
    job.lease.reset();
    LaneOf(job).backlog.Remove(job.cost);
  }
  const int64_t others = jobs_ -= std::ssize(jobs);
  lock.unlock();
  DeliverReplies(std::move(jobs), std::move(outcomes), /*idle=*/others == 0, reply_pool_);
}

}  // namespace rondo

// One device: its back end, its queue, and the one thread that touches it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "kernels/backend.h"
#include "server/runtime/job.h"
#include "server/runtime/lanes.h"
#include "server/runtime/loaded_model.h"
#include "server/runtime/queue_bytes.h"
#include "server/runtime/reply_pool.h"

namespace rondo {

// Any thread may call it.
//
// Jobs wait in lanes, and only those of one lane share a batch. The thread gives the lanes turns of
// a few milliseconds, and a batch that is not done by then pauses. A job that its runner must
// prepare first, as by compiling for its shapes, goes by way of a thread of its own model. A batch
// of staged calls is only launched, and the next such batch is launched while it runs.
class Device {
 public:
  using Opener = std::function<Result<std::unique_ptr<Backend>>()>;
  using RunnerMaker = std::function<std::unique_ptr<ModelRunner>(Backend&, const Model&)>;

  struct Options {
    std::string name;
    // That wait or run. Those of live sequences are admitted whatever their number.
    int64_t max_jobs = 4096;
    int64_t max_bytes = int64_t{2} << 30;  // As QueueBytes.
    Seconds max_backlog{0.2};              // Of each lane. Zero for no limit.
    int64_t max_sequences = 100'000;
    Seconds stuck_limit{};  // On one piece of work, for the watchdog. Zero for none.
    int reply_threads = 2;
    // How long its thread, and one reply thread, look for more work before they sleep.
    std::chrono::microseconds spin{};
    // Called on the device's thread.
    std::function<void(const Device&, const Model&, int64_t sequences)> on_batch = [](auto&&...) {};
  };

  // Calls `open` on the device's new thread.
  static Result<std::unique_ptr<Device>> Start(const Opener& open, Options options);
  // Finishes the jobs that it has. Only those may still hold its loaded models.
  ~Device();

  const std::string& name() const { return options_.name; }
  const std::string& description() const { return backend_->traits().description; }
  const Pool& pool() const { return backend_->pool(); }
  int64_t jobs() const { return jobs_; }
  int64_t sequences() const { return sequences_; }
  int64_t max_sequences() const { return options_.max_sequences; }

  // An error once the device has failed for good.
  Status health() const;
  // Changes with each piece of work. Absent while it waits for some.
  std::optional<int64_t> pulse() const;
  Seconds stuck_limit() const { return options_.stuck_limit; }

  // Waits for the model's runner, which is loaded in steps with batches between them.
  Result<std::unique_ptr<LoadedModel>> Load(std::shared_ptr<const Model> model,
                                            const RunnerMaker& make);

  // Waits for operations of its back end, which `work` issues on its thread between two batches.
  Status Perform(const std::function<void()>& work);
  // The same for long work. A batch has a turn at each of its pauses, which come after `length`
  // where that is given.
  Status PerformInTurns(const std::function<Resumable()>& work,
                        std::optional<Clock::duration> length = {});

  // Both happen soon, on the device's thread. Trim gives back unused memory.
  void Dispose(std::unique_ptr<KeptPass> pass);
  void Trim(bool even_if_busy = false);

  // To the device of the job's loaded model. A full queue refuses it at once.
  static Status Submit(Job job);
  // The same for a thread that waits for the outcome.
  static Result<Outcome> Await(Call call, std::shared_ptr<LoadedModel> loaded);

 private:
  friend class LoadedModel;
  friend class Slot;

  struct Launched {
    Lane* lane;
    std::unique_ptr<RunningBatch> batch;
    int64_t mark;
  };

  explicit Device(Options options);
  Status Admit(Jobs one);
  // Gives the job a lease on its bytes, unless it has one on as many.
  Status LeaseBytes(Job& job);
  // On the preparer's thread. It hands the job on to its lane, or to Complete.
  void Prepare(Jobs one);
  Status AddSequence(const LoadedModel& loaded);
  void RemoveSequence() { --sequences_; }
  void Forget(const LoadedModel* loaded);
  std::unexpected<Error> Full(std::string_view flag) const;
  std::unique_lock<std::mutex> Lock() const;
  void Post(std::move_only_function<void()> task);
  Status RunOnThread(std::move_only_function<Status()> task);

  // For these four, the lock is held.
  void NoteNews();
  Lane& LaneOf(const Job& job);
  void Enqueue(Jobs one);
  // For work that is not of a live sequence.
  Status CheckRoom(Lane& lane, Clock::time_point now);

  // The rest are for the device's thread.
  void Serve();
  // Returns false once the device is stopping, and has none left.
  bool AwaitWork();
  void RunTasks();
  void DropAbandoned();
  void TakeTurn();
  // Waits until the oldest launched batch has ended, and completes it. Or with `until_news`,
  // returns once there is new work.
  void AwaitLaunched(bool until_news);
  // As the back end's, for a batch.
  Status Finish();
  // Returns how the batch has ended, if it has.
  std::optional<Status> Advance(RunningBatch& batch, Clock::time_point until);
  void End(Lane& lane, std::unique_ptr<RunningBatch> batch, const Status& status,
           Clock::time_point turn_began);
  void Complete(Jobs jobs, std::vector<Result<Outcome>> outcomes);

  const Options options_;
  std::unique_ptr<Backend> backend_;
  std::atomic<int64_t> jobs_ = 0;
  QueueBytes bytes_;
  std::atomic<int64_t> sequences_ = 0;
  std::atomic<int64_t> pulse_ = 0;
  std::atomic<bool> news_ = false;  // Whether work may wait. It changes under the lock.

  mutable std::mutex mutex_;  // Guards all down to the gap.
  std::condition_variable changed_;
  std::vector<std::move_only_function<void()>> tasks_;
  Lanes lanes_;
  int64_t preparing_ = 0;  // Jobs that are in no lane yet.
  Status health_;
  bool idle_ = false, stopping_ = false;

  // These are the thread's alone.
  Clock::duration last_paused_turn_{};
  std::deque<Launched> launched_;

  ReplyPool reply_pool_;
  std::jthread thread_;
};

}  // namespace rondo

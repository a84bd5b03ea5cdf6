// One device: its back end, its queue, and the one thread that touches it.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "kernels/backend.h"
#include "server/runtime/backlog.h"
#include "server/runtime/batcher.h"
#include "server/runtime/job.h"
#include "server/runtime/loaded_model.h"
#include "server/runtime/reply_pool.h"

namespace rondo {

// Any thread may call it.
//
// Jobs wait in lanes by how many windows they take, and only those of one lane share a batch. Each
// lane runs one batch at a time. The thread takes whole batches of the first lane, for as long as
// the last window took, then one window of the next other lane that has work, and so on. So no job
// waits for one that is far longer. A job that its runner must prepare first, as by compiling for
// its shapes, goes by way of a thread of its own model.
class Device {
 public:
  using Opener = std::function<Result<std::unique_ptr<Backend>>()>;
  using RunnerMaker = std::function<std::unique_ptr<ModelRunner>(Backend&, const Model&)>;

  struct Options {
    std::string name;
    // Of the jobs that wait or run. One job is admitted whatever its bytes, and those of live
    // sequences whatever their number.
    int64_t max_jobs = 4096;
    int64_t max_bytes = int64_t{2} << 30;
    Seconds max_backlog{0.2};  // Of each lane. Zero for no limit.
    int64_t max_sequences = 100'000;
    Seconds stuck_limit{};  // On one piece of work, for the watchdog. Zero for none.
    int reply_threads = 2;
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

  // Both happen soon, on the device's thread. Trim gives back unused memory, unless there is work.
  void Dispose(std::unique_ptr<KeptPass> pass);
  void Trim();

  // To the device of the job's loaded model. A full queue refuses it at once.
  static Status Submit(Job job);
  // The same for a thread that waits for the outcome.
  static Result<Outcome> Await(Call call, std::shared_ptr<LoadedModel> loaded);

 private:
  friend class LoadedModel;
  friend class Slot;
  class Running;

  static constexpr size_t kLanes = 4;

  explicit Device(Options options);
  Status Admit(Job job);
  // Counts the job among those that the device holds. The lock is held.
  Status Reserve(const Job& job);
  // On the preparer's thread. It hands the job on to its lane, or to Complete.
  void Prepare(Job job);
  // The lock is held.
  void Enqueue(Job job);
  // For work that is not of a live sequence. The lock is held.
  Status CheckRoom(size_t lane, Clock::time_point now);
  Status AddSequence();
  void RemoveSequence() { --sequences_; }
  std::unexpected<Error> Full(std::string_view flag) const;
  void Post(std::move_only_function<void()> task);
  Status RunOnThread(std::move_only_function<Status()> task);
  size_t LaneOf(const Job& job) const;
  void Serve();
  // Returns false once the device is stopping, and has none left.
  bool AwaitWork();
  void RunTasks();
  void DropAbandoned();
  // Runs one batch of the first lane, and more of them for that long.
  void RunShortJobs(Clock::duration time);
  // Runs one window of the next other lane that has work, and returns how long that took.
  Clock::duration RunLongWindow();
  // Does a lane's next piece of work, and returns whether it had any.
  bool Advance(size_t lane);
  void End(size_t lane, Running& running, const Status& status);
  // The lock is held.
  bool HasWork() const;
  void Complete(std::vector<Job> jobs, std::vector<Result<Outcome>> outcomes);

  const Options options_;
  std::unique_ptr<Backend> backend_;
  std::atomic<int64_t> jobs_ = 0;
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<int64_t> sequences_ = 0;
  std::atomic<int64_t> pulse_ = 0;

  mutable std::mutex mutex_;  // Guards all down to the gap.
  std::condition_variable changed_;
  std::vector<std::move_only_function<void()>> tasks_;
  std::array<Batcher, kLanes> lanes_;
  std::array<Backlog, kLanes> backlogs_;
  int64_t preparing_ = 0;  // Jobs that are in no lane yet.
  Status health_;
  bool idle_ = false, stopping_ = false;

  // These two are the thread's alone.
  std::array<std::unique_ptr<Running>, kLanes> running_;
  size_t last_long_lane_ = 0;

  ReplyPool reply_pool_;
  std::jthread thread_;
};

}  // namespace rondo

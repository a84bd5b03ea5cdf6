// The trainers that a server has.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/runtime/reply_pool.h"
#include "server/runtime/training/trainer.h"

namespace rondo {

// Each has a thread, which takes its tasks in order. Any thread may call this, but not from a task.
class Trainers {
 public:
  struct Summary {
    std::string id, model, device;
    OptimizerSettings optimizer;
    std::vector<std::string> frozen;
    DType precision = DType::kF32;
    uint64_t seed = 0;
    int64_t steps = 0;
  };

  struct Options {
    int64_t max_trainers = 16;
    int64_t max_per_caller = 0;  // Zero for no limit of its own.
    Seconds idle_limit{};        // After it, a trainer may have to make room. Zero for never.
    // Null where there is no place for checkpoints.
    std::function<Status(std::string_view caller, std::string_view name, const TrainerState&)>
        write_checkpoint;
    std::function<Clock::time_point()> now = Clock::now;
  };

  explicit Trainers(Options options) : options_(std::move(options)) {}

  // Where a limit or a device's memory leaves no room, the trainer that has been idle longest is
  // saved and removed. One thread at a time calls this or Remove.
  Result<Summary> Add(std::string_view caller, const std::function<Result<Trainer>()>& make);

  // What a task returns is called once List shows the task's effect.
  using Reply = std::move_only_function<void()>;
  Status Post(std::string_view caller, const std::string& id,
              std::move_only_function<Reply(Trainer&)> task);
  // Waits for its tasks.
  Status Remove(std::string_view caller, const std::string& id);
  // Takes no more trainers or tasks, and saves each trainer after the tasks that it has. Returns
  // why any left no checkpoint.
  std::vector<Error> Stop();

  std::vector<Summary> List(std::string_view caller) const;
  int64_t size() const;

 private:
  struct Entry {
    Entry(std::string_view own, Trainer made, Clock::time_point now);
    ~Entry() { thread.Flush(); }

    Summary Summarize() const;
    std::string Describe() const;

    const std::string caller;
    Trainer trainer;
    const Summary first;
    std::atomic<int64_t> steps, tasks = 0;
    std::atomic<Clock::time_point> used;
    ReplyPool thread{1};
  };

  // Why there is no room, and whose trainers would make some.
  struct Shortage {
    Error error;
    std::optional<std::string_view> caller;  // Absent for anyone's.
  };

  std::optional<Shortage> FindShortage(std::string_view caller) const;
  // The trainer that can make room. Where none can, the error names the longest idle.
  Result<Entry*> FindIdle(const Shortage& shortage) const;
  Status MakeRoom(const Shortage& shortage);
  // On the entry's thread.
  Status Save(Entry& entry, std::string_view cause) const;
  // With the lock held.
  Result<Entry*> Find(std::string_view caller, const std::string& id) const;

  const Options options_;
  mutable std::mutex mutex_;  // Guards the three below.
  std::map<std::string, std::unique_ptr<Entry>> entries_;
  std::deque<std::string> evicted_;  // The latest handles.
  bool stopped_ = false;
};

}  // namespace rondo

// The trainers that a server has.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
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
    int64_t steps = 0;
  };

  explicit Trainers(int64_t limit) : limit_(limit) {}

  // Calls `make` only where there is room. One thread at a time calls this.
  Result<Summary> Add(std::string_view caller, const std::function<Result<Trainer>()>& make);

  // What a task returns is called once List shows the task's effect.
  using Reply = std::move_only_function<void()>;
  Status Post(std::string_view caller, const std::string& id,
              std::move_only_function<Reply(Trainer&)> task);
  // Waits for its tasks.
  Status Remove(std::string_view caller, const std::string& id);

  std::vector<Summary> List(std::string_view caller) const;
  int64_t size() const;

 private:
  struct Entry {
    Entry(std::string_view own, Trainer made);
    ~Entry() { thread.Flush(); }

    Summary Summarize() const;

    const std::string caller;
    Trainer trainer;
    const Summary first;
    std::atomic<int64_t> steps, tasks = 0;
    ReplyPool thread{1};
  };

  // With the lock held.
  Result<Entry*> Find(std::string_view caller, const std::string& id) const;

  const int64_t limit_;
  mutable std::mutex mutex_;  // Guards the one below.
  std::map<std::string, std::unique_ptr<Entry>> entries_;
};

}  // namespace rondo

// A call on its way through a device.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string_view>

#include "base/result.h"
#include "base/tensor.h"
#include "server/model/call.h"
#include "server/runtime/loaded_model.h"
#include "server/runtime/queue_bytes.h"

namespace rondo {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Outcome : Reply {
  std::string_view device;
  std::string_view kernel;
  int64_t batch_size = 0;  // The sequences of the whole batch.
  Seconds queue_time{};    // Spent waiting.
  Seconds compute_time{};  // Of its batch, and of any preparation.
  // The outcomes of one batch share it, so that statistics can count that batch once.
  std::shared_ptr<std::atomic_flag> batch_counted;
  // Whoever sends the reply keeps this until it is written.
  std::shared_ptr<QueueBytes::Lease> lease;
  // For traces.
  Clock::time_point began, ended;  // Its batch.
  Seconds preparation_time{};
  int64_t model_version = 0;
};

// A thread that takes tasks. Any other may call it.
class Executor {
 public:
  virtual ~Executor() = default;

  virtual void Execute(std::move_only_function<void()> task) = 0;
};

struct Job {
  static constexpr size_t kFirstLongSize = 2;  // Such a job takes more than one window.

  Call call;  // Its tensors stay valid until `done` is called.
  // Whether the caller has left, or its deadline has passed. The device's threads ask.
  std::function<bool()> abandoned = [] { return false; };
  // Called exactly once where the job is admitted, on one of its device's threads or on `origin`.
  std::move_only_function<void(Result<Outcome>)> done;
  std::shared_ptr<LoadedModel> loaded;
  Executor* origin = nullptr;   // Whose cache has its data, if that is known.
  int64_t unwritten_bytes = 0;  // Of its stream's earlier replies.

  // The device sets these.
  Clock::time_point queued;
  Seconds preparation_time{};
  std::shared_ptr<QueueBytes::Lease> lease;
  size_t size = 0;     // As Lanes::SizeOf.
  Seconds cost{};      // As foreseen.
  bool alone = false;  // After its batch has run out of memory.
};

// A job is large, so it passes from list to list without being moved.
using Jobs = std::list<Job>;

}  // namespace rondo

// Plans recurrences for one GPU, and launches them.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "kernels/cuda/backend.h"
#include "kernels/cuda/context.h"
#include "kernels/cuda/graph.h"
#include "kernels/cuda/planner.h"
#include "kernels/cuda/recurrence.h"
#include "kernels/cuda/tiled_launch.h"
#include "kernels/packing.h"

namespace rondo::cuda {

// It belongs to its context's thread.
class Launcher {
 public:
  // Loads the kernels, and asks the GPU how much of them it runs at once.
  static Result<Capacity> Measure(const cudaDeviceProp& properties, const Options& options);

  Launcher(Context& context, const Capacity& capacity, const Options& options)
      : context_(context), capacity_(capacity), choose_(options.choose_plan) {}

  Context& context() const { return context_; }
  const Capacity& capacity() const { return capacity_; }
  Plan PlanFor(Workload work);

 private:
  Context& context_;
  Capacity capacity_;
  decltype(Options::choose_plan) choose_;
  std::map<std::tuple<Cell, DType, Pass, int, int64_t, int64_t, int, int>, std::vector<Plan>>
      plans_;
};

// One window's recurrence in one or both directions, with the scratch memory that its plan needs.
class Launch {
 public:
  Launch(Launcher& launcher, const Problem& problem, const LayerSpec& spec, const Window& window,
         int directions);

  // Otherwise the caller puts the input product into the slots, before the recurrence.
  bool fuses_input() const { return plan_.fuses_input(); }
  // The rows that Direction::dbias needs.
  int64_t bias_rows() const { return tiled_ ? tiled_->bias_rows() : recurrence_.batch; }

  // Adds a direction.
  void Add(Direction memory, const Factors& factors);

  // Issues `before`, the recurrence and `after`, which allocate nothing. `addresses` are all that
  // they use, so that a call which recurs can be replayed from `graphs`.
  void Run(GraphCache& graphs, std::vector<const void*> addresses,
           const std::function<void()>& before, const std::function<void()>& after);

 private:
  void RunRecurrence();
  void RunPersistent(const Persistent& plan);
  void RunSingle(const Single& plan);
  void RunStepwise(int direction);

  Context& context_;
  const Window& window_;
  Plan plan_;
  Recurrence recurrence_;
  std::array<Factors, 2> factors_;
  Buffer offsets_, mailbox_;        // For the kernels that run all turns.
  Buffer sums_, operand_, states_;  // For the stepwise one.
  std::optional<TiledLaunch> tiled_;
};

}  // namespace rondo::cuda

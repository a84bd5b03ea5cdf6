// Compiled tasks on a back end, and one run through them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/tasks/compile.h"
#include "engine/tasks/recurrence.h"

namespace rondo::engine {

// It belongs to its back end's thread, and the back end outlives it.
struct LoadedTasks {
  struct Task {
    std::unique_ptr<Program> program;
    std::shared_ptr<SharedLayer> layer;
    std::vector<Task> body;
  };

  // Comes first.
  Resumable Load(LayerCache& layers);

  Backend& backend;
  std::shared_ptr<const CompiledTasks> compiled;
  std::vector<Task> tasks;
};

// Its work is operations of the back end. Between its two parts it holds what the second needs, and
// so is a tape.
class TaskRun {
 public:
  explicit TaskRun(std::shared_ptr<const LoadedTasks> loaded);

  bool Reads(size_t port) const;
  // Each that it reads is set before the first part that does.
  DeviceTensor& input(size_t port) { return tensors_[port]; }

  // Once each, in this order.
  Resumable RunFirstPart();
  Resumable RunSecondPart();

  const DeviceTensor& output(size_t port) const { return tensors_[tasks_.outputs[port]]; }
  // Such as an index out of range. It waits for the back end, where the graph can have one.
  Status Fault() const;

 private:
  // Some tasks, with their tensors.
  struct Frame {
    const graph::Tasks& tasks;
    std::span<const LoadedTasks::Task> loaded;
    std::vector<DeviceTensor>& tensors;
    bool in_loop = false;
  };
  using Tensors = std::vector<DeviceTensor>;

  Resumable Run(Frame frame, size_t first, size_t end);
  Resumable RunTask(const Frame& frame, size_t index, Tensors& results);
  Resumable RunProgram(Program& program, const Tensors& reads, const Tensors& results, bool recurs);
  Resumable RunLoop(const Frame& frame, size_t index, Tensors& results);

  std::shared_ptr<const LoadedTasks> loaded_;
  Backend& backend_;
  const graph::Tasks& tasks_;
  Tensors tensors_;
  Buffer fault_;
};

}  // namespace rondo::engine

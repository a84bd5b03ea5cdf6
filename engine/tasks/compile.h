// A graph with gradients, compiled for a back end: one call, whose weights are among its inputs.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/executable.h"
#include "engine/program.h"
#include "graph/gradients/tasks.h"

namespace rondo::engine {

// Immutable.
struct CompiledTasks {
  // Of each task: a graph's program, or a loop's tasks.
  struct Code {
    std::unique_ptr<const ProgramCode> program;
    std::vector<Code> body;
  };

  graph::Tasks tasks;
  std::vector<Code> code;
  std::vector<Error> faults;
  DType precision = DType::kF32;  // Of its recurrences.
  int64_t bytes = 0;              // Of its constants and tables, roughly.
};

// As Compile. Its first part computes the first `first_outputs`.
Result<std::shared_ptr<const CompiledTasks>> CompileTasks(const graph::Graph& graph,
                                                          size_t first_outputs,
                                                          const Backend& backend,
                                                          const CompileOptions& options);

}  // namespace rondo::engine

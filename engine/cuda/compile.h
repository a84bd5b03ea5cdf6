// Compiles a graph for a GPU. The cpu variant has this header too, and it always fails there.
#pragma once

#include <memory>
#include <vector>

#include "engine/executable.h"
#include "engine/program.h"

namespace rondo::engine::cuda {

// Fails with kUnimplemented for any other back end. It adds the plan's faults.
Result<std::unique_ptr<const ProgramCode>> Compile(const graph::Graph& graph,
                                                   const Backend& backend,
                                                   const CompileOptions& options,
                                                   std::vector<Error>& faults);

}  // namespace rondo::engine::cuda

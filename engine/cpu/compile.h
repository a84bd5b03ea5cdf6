// Compiles a graph for the CPU.
//
// Rows run in one of two ways. A tile of two vectors' worth of rows keeps each element of all its
// rows side by side, so that every step is vectorised, however small or oddly shaped. A row that
// runs alone is vectorised along its elements.
#pragma once

#include <memory>
#include <vector>

#include "engine/program.h"
#include "graph/graph.h"
#include "kernels/cpu/backend.h"

namespace rondo::engine::cpu {

// It adds the plan's faults.
Result<std::unique_ptr<const ProgramCode>> Compile(const graph::Graph& graph,
                                                   const rondo::cpu::Backend& backend, bool one_row,
                                                   std::vector<Error>& faults);

}  // namespace rondo::engine::cpu

// Chooses the compiler for a back end.
#pragma once

#include <memory>
#include <vector>

#include "engine/executable.h"
#include "engine/program.h"

namespace rondo::engine {

// Whether its memory is the host's.
bool IsOnHost(const Backend& backend);

// It adds the plan's faults.
Result<std::unique_ptr<const ProgramCode>> CompileProgram(const graph::Graph& graph,
                                                          const Backend& backend,
                                                          const CompileOptions& options,
                                                          std::vector<Error>& faults);

}  // namespace rondo::engine

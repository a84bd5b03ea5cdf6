// Chooses the compiler for a back end.
#pragma once

#include <memory>
#include <vector>

#include "engine/executable.h"
#include "engine/program.h"

namespace rondo::engine {

// Whether its memory is the host's.
bool IsOnHost(const Backend& backend);

// The size of the values that are lifted out of a loop, so that they stay in the device's cache.
int64_t LiftedElements(const Backend& backend);

// It adds the plan's faults.
Result<std::unique_ptr<const ProgramCode>> CompileProgram(const graph::Graph& graph,
                                                          const Backend& backend,
                                                          const CompileOptions& options,
                                                          std::vector<Error>& faults);

}  // namespace rondo::engine

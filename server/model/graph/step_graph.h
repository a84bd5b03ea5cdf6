// One step of a sequence: a call of the file, with all that its config has the server hold.
#pragma once

#include <cstdint>
#include <span>

#include "graph/graph.h"
#include "server/model/model.h"

namespace rondo {

// `shapes` are those of the signature's inputs, and `batch` is what its states follow. The graph
// has the signature's inputs and outputs, and then an input and an output for each state. Any
// further ports of the file come last.
Result<graph::Graph> StepGraph(const decltype(GraphSource::import)& import,
                               const Signature& signature, std::span<const Shape> shapes,
                               int64_t batch);

}  // namespace rondo

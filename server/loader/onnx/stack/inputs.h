// Guesses what a graph's inputs are for. Following its nodes then proves the guess, or declines it.
#pragma once

#include <span>
#include <vector>

#include "base/result.h"
#include "onnx/onnx.pb.h"
#include "server/loader/onnx/stack/tracer.h"
#include "server/model/port.h"

namespace rondo::onnx::stack {

struct Inputs {
  std::vector<Binding> bindings;  // In the graph's order. An open size counts as the batch.
  bool token_ids = false;
};

// `nodes` are those that depend on the inputs.
Result<Inputs> GuessInputs(const Graph& graph, std::span<const Node* const> nodes);

// The trace before any node, if x has that order. A state whose shape allows either order gets
// `states`. It settles the bindings' orders and open sizes.
Trace BeginTrace(Inputs& inputs, Binding::Order x, Binding::Order states,
                 const NamedTensors& constants);

}  // namespace rondo::onnx::stack

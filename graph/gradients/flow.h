// Finds the values that gradients flow through.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace rondo::graph {

// A value has a gradient where it depends smoothly on a wanted input, and a seeded output so
// depends on it.
class Flow {
 public:
  // `wanted` has an entry for each input, and `seeded` for each output.
  Flow(const Graph& graph, const std::vector<bool>& wanted, const std::vector<bool>& seeded);

  // For a node with results, whether any of them has one.
  bool at(NodeId id) const { return active_[id] && useful_[id]; }
  bool into(const Node& node, size_t operand) const;

  // Of a loop's body: the inputs and the outputs that have gradients in some pass.
  struct Ports {
    std::vector<bool> inputs, outputs;
  };
  Ports InLoop(NodeId id) const;

 private:
  const Graph& graph_;
  std::vector<bool> active_, useful_;
};

}  // namespace rondo::graph

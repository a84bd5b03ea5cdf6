// Cuts a state that packs several things into one for each. So the layers in one tensor come
// apart, as do the two parts of complex numbers, and the steps that a convolution remembers.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "graph/graph.h"

namespace rondo::graph {

struct Pieces {
  struct Piece {
    State whole;       // In the graph that was cut.
    Join::Part place;  // Within that.
  };

  // A state's first piece has its ports, and the others have new ones after all the old.
  Graph graph;
  std::map<int32_t, Piece> by_input;
};

// A state stays whole unless it lies in a cycle. It also does where only recurrences give it. The
// elements of a piece are in the order in which they are computed.
Pieces CutStates(const Graph& graph);

// The node and the place that each element of a view comes from, seen through one join.
std::vector<std::pair<NodeId, int64_t>> SourcesOf(const Graph& graph, const View& view);

}  // namespace rondo::graph

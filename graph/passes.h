// Changes to a graph that leave what it computes as it is. Each also changes the bodies of loops.
#pragma once

#include <functional>

#include "base/result.h"
#include "graph/graph.h"

namespace rondo::graph {

// Follows each element through copies, joins and constant gathers to the node that computes it.
// Where a view can reach it there, nothing is copied. Elsewhere one join copies what is read.
Graph SimplifyLayouts(const Graph& graph);

// Moves into each product the bias, the scale, a second product and the activation that follow it.
Graph FuseProducts(Graph graph);

// Spells recurrences out as products, maps and loops, but for those outside any loop that `keep`
// holds for.
Result<Graph> ExpandRecurrences(const Graph& graph, const std::function<bool(const Node&)>& keep);

}  // namespace rondo::graph

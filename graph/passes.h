// Changes to a graph that leave what it computes as it is. Each also changes the bodies of loops.
#pragma once

#include <functional>
#include <vector>

#include "base/result.h"
#include "graph/graph.h"

namespace rondo::graph {

// Follows each element through copies, joins and constant gathers to the node that computes it.
// Where a view can reach it there, nothing is copied. Elsewhere one join copies what is read. It
// follows `budget` elements at most.
Graph SimplifyLayouts(const Graph& graph, int64_t budget = 1 << 25);

// Moves into each product the bias, the scale, a second product and the activation that follow it.
Graph FuseProducts(Graph graph);

// Spells recurrences out as products, maps and loops, but for those outside any loop that `keep`
// holds for.
Result<Graph> ExpandRecurrences(const Graph& graph, const std::function<bool(const Node&)>& keep);

// The same, but that those which stay become trained ones.
Result<Graph> ExpandForGradients(const Graph& graph, const std::function<bool(const Node&)>& keep);

// Where each cycle of a loop is a scan, which keeps the elements of its states apart, all else
// leaves the loop and is computed for many passes at once. Those passes make values of about
// `block` elements.
Graph LiftLoops(const Graph& graph, int64_t block);

// A graph that computes `rows` calls at once. Each output, and each input that is not `shared`,
// gets a first axis of that size. It has no recurrence.
Graph Batched(const Graph& graph, int64_t rows, const std::vector<bool>& shared);

}  // namespace rondo::graph

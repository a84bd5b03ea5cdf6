// The graph of a whole pass: every step of every row, forward and then backward.
#pragma once

#include <vector>

#include "graph/graph.h"
#include "server/model/gradients/flat_layout.h"
#include "server/model/gradients/graph_pass.h"

namespace rondo {

// Tensors have the caller's layouts.
//
// It takes the inputs, the states, each row's length, the number of the longest row, the key of its
// random numbers, all weights in one, and the gradient at each seeded output of floats.
//
// It gives the outputs, the next states and in training the updated weights, which are the first
// part. Then come the gradient of each wanted input and state, and those of the weights in one.
struct PassGraph {
  graph::Graph graph;
  size_t first_part = 0;
  std::vector<bool> reached;  // For each weight, whether a gradient flows to it.
  int64_t work = 1;           // Of the forward pass.
};

Result<PassGraph> MakePassGraph(const Model& model, const PassShape& shape,
                                const FlatLayout& weights);

}  // namespace rondo

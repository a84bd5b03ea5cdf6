// Finds which nodes of a graph with states have to wait for the step before. A loop's body counts
// as such a graph.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "graph/graph.h"

namespace rondo::graph {

// With more states than this, a graph counts as one cycle of the last kind.
inline constexpr size_t kMostStates = 256;

// Some states whose next values need each other, and the nodes on the way.
struct Cycle {
  enum class Kind : uint8_t {
    kDelay,  // One state that does not need itself. It has no nodes.
    kScan,   // Maps of the states' own size, such as h = a * h + b.
    kOther,
  };

  Kind kind = Kind::kDelay;
  std::vector<State> states;
  std::vector<NodeId> nodes;  // In order, with the states' inputs.
};

// Each of those states is in one. A cycle comes after those that it needs.
std::vector<Cycle> FindCycles(const Graph& graph, std::span<const State> states);

// Some nodes as a graph of their own.
struct Excerpt {
  Graph graph;
  std::vector<View> reads;  // What each input takes, but for those of states. They are contiguous.
};

// The nodes are in order, and the results view them. Those states become its first inputs.
Excerpt Extract(const Graph& graph, std::span<const NodeId> nodes, std::span<const View> results,
                std::span<const State> states = {});

// One step of a scan. Its first inputs and outputs are the states, and the nodes that are `kept`
// are further outputs. It also takes in the maps that only spread fewer values over the states, so
// that those need no memory. `is_fixed` tells the inputs that are the same in every step.
Excerpt CellOf(const Graph& graph, const Cycle& scan, std::span<const NodeId> kept = {},
               const std::function<bool(const Input&)>& is_fixed = {});

}  // namespace rondo::graph

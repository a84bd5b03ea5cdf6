// A schedule while it is made. In its graphs, an input's `port` is the number of a tensor.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "graph/schedule.h"

namespace rondo::graph {

struct Draft {
  // With a tensor for each port. It is to write every output.
  explicit Draft(Graph whole);

  int32_t OutputTensor(int32_t output) const {
    return static_cast<int32_t>(graph.inputs.size()) + output;
  }
  int32_t AddTensor(Type type, int64_t size, bool carried = false);
  // A new tensor, which the graph is to write.
  int32_t Write(const View& view);
  // The whole of a tensor, as a further one of those nodes.
  View Read(int32_t tensor, std::vector<Node>& nodes) const;
  // Makes a node the whole of a tensor.
  void Replace(Node& node, int32_t tensor) const;
  // The stage that writes those tensors, out of those nodes.
  Schedule::Stage Gathered(std::vector<Node> nodes, const std::map<int32_t, View>& wanted) const;

  Graph graph;                         // What is left to compute.
  std::map<int32_t, View> writes;      // What it is to write to each tensor.
  std::vector<Schedule::Stage> taken;  // Out of it, and in no order.
  Schedule schedule;                   // Without its stages.
};

// Of a recurrence.
int64_t SizeOfY(const Node& layer);
Schedule::Layer LayerOf(const Node& layer);

// Takes every state out of a graph, into stages that carry it from step to step. Absent where that
// fails. A cycle that is left shows only when the stages are put in order.
std::optional<Draft> CarryStates(const Graph& graph);

}  // namespace rondo::graph

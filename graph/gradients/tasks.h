// A graph cut into tasks, so that its large nodes can run on a back end's own operations.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <variant>
#include <vector>

#include "graph/graph.h"

namespace rondo::graph {

// Tasks run in order, and pass tensors to each other, by number. None changes what it reads.
struct Tasks {
  struct Tensor {
    Type type = Type::kFloat;
    int64_t size = 0;
  };

  // A loop whose body has such nodes.
  struct Repeated {
    int64_t count = 1;
    int32_t carried = 0;
    std::shared_ptr<const Tasks> body;
  };

  struct Task {
    // A graph has only the nodes that every back end compiles, and reads whole tensors.
    std::variant<Graph, MatrixProduct, Scatter, TrainedRecurrence, RecurrenceGradient, Repeated>
        work;
    // A view's node is a tensor. Only a matrix product's and a loop's may have gaps.
    std::vector<View> reads;
    std::map<int32_t, NodeId> writes;  // By the number of each output or result that is needed.
    std::vector<NodeId> frees;         // What nothing reads after it.
  };

  std::vector<Tensor> tensors;  // The graph's inputs come first.
  std::vector<Task> tasks;
  size_t first_part = 0;  // So many tasks give the first outputs.
  std::vector<NodeId> outputs;
};

// Small nodes run as late as they can, so that few values are held at a time. The first part
// computes the first `first_outputs`.
Tasks CutIntoTasks(const Graph& graph, size_t first_outputs);

}  // namespace rondo::graph

// A graph cut into stages, so that its large recurrences can run on kernels of their own.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "base/result.h"
#include "graph/graph.h"

namespace rondo::graph {

// A token is one step of one sequence. Stages pass tensors to each other, by number, and each
// tensor has a row for every token. A `carried` one has a row for every sequence instead.
struct Schedule {
  struct Tensor {
    Type type = Type::kFloat;
    int64_t size = 0;
    bool carried = false;
  };

  // Reads x, h and any c, and writes y, the last h and any last c. Where its states are carried it
  // runs through all steps of each sequence, advances them in place, and writes only y.
  struct Layer {
    Recurrence recurrence;
    int64_t steps = 1, batch = 1;  // Of one token.
  };

  // Reads a value and a carried tensor, and writes the value of the step before if that is wanted.
  // The carried tensor stands before the first step, and is left with the last step's value.
  struct Delay {};

  // Runs a graph of maps through the steps of each sequence. It reads a carried tensor for each of
  // the graph's states and then its other inputs, and writes the states after each step.
  struct Scan {
    Graph cell;
  };

  // A graph reads a tensor for each input and writes one for each output. It has no recurrence.
  struct Stage {
    std::variant<Graph, Layer, Delay, Scan> work;
    std::vector<int32_t> reads, writes;
  };

  std::vector<Tensor> tensors;  // The graph's inputs, then its outputs, and then any others.
  std::vector<Stage> stages;
  // Where states are carried: from the first states to the carried tensors, and from those to the
  // last states.
  std::optional<Stage> opening, closing;
};

// A narrower recurrence does as well among the steps around it, and in f32 as in int8.
inline bool IsWide(const Recurrence& layer) { return layer.spec.hidden_size >= 64; }

// Which wide recurrences get stages of their own.
enum class WideLayers : uint8_t { kLong, kAll };

// For one step of each sequence. States are inputs and outputs like any other.
Result<Schedule> ScheduleStep(const Graph& graph, WideLayers wide = WideLayers::kLong);

// For many steps at once: all that lies in no cycle runs over every token together. Absent where
// the graph has no state, or a cycle that is neither a known cell nor a scan.
Result<std::optional<Schedule>> ScheduleSteps(const Graph& graph,
                                              WideLayers wide = WideLayers::kLong);

}  // namespace rondo::graph

// What Loop and Scan have in common: a body that runs several times.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {

struct Iteration {
  // An input of the body that takes an output of the pass before.
  struct Carried {
    ValueId input = kAbsent, output = kAbsent;
    Item first;
  };

  std::string_view origin;
  const Block* body = nullptr;
  int64_t limit = 0;  // Of the passes.
  std::vector<Carried> carried;
  // Whether the first carried value is a condition, which ends the passes once it is false.
  bool conditional = false;
  ValueId counter = kAbsent;  // The input that gets the number of the pass.
  Shape counter_shape;
  // Inputs that get their pass's place along the first axis of an array.
  std::vector<std::pair<ValueId, Array>> scanned;
  std::vector<ValueId> stacked;  // Outputs that are kept from every pass.
};

struct Outcome {
  std::vector<Item> carried;  // The last values.
  std::vector<Array> stacks;  // With the passes as their first axis.
};

// Gives one loop in the graph where every pass has the same shapes, and otherwise unrolls it.
Outcome Iterate(Evaluator& evaluator, const Iteration& iteration);

// For Iterate, and for Roll.

// Whether that pass runs, with those carried values.
bool Continues(Evaluator& evaluator, const Iteration& iteration, int64_t pass,
               const std::vector<Item>& carried);
// Sets the inputs of the body.
void BeginPass(Evaluator& evaluator, const Iteration& iteration, int64_t pass,
               const std::vector<Item>& carried);
std::vector<Item> FirstValues(Evaluator& evaluator, const Iteration& iteration);
// The outcome as one loop of the graph. Absent where the passes cannot be one.
std::optional<Outcome> Roll(Evaluator& evaluator, const Iteration& iteration);

}  // namespace rondo::onnx::lowering

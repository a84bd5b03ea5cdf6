// What the input of `forward` and `stream` is, whatever its format.
#pragma once

#include <variant>

#include "client/cli/commands.h"
#include "client/cli/sound.h"

namespace rondo::cli {

struct Input {
  Result<v1::ModelInfo> model;  // A Sound always has one.
  std::variant<NamedTensors, Sound> values;
  FileCall call;       // With the layout that a table's rows have got.
  bool whole = false;  // Whether a table or a recording has been shaped for one call of a graph.
};

// A table becomes one sequence. Whatever a pipeline is given becomes a Sound, and so does an audio
// file for a model that gives outputs step by step.
Result<Input> ReadInput(const Client& client, const FileCall& call);

}  // namespace rondo::cli

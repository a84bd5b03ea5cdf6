// A pipeline's stages in order, with those of the pipelines within it, and what each one takes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "server/loader/pipeline/stage.h"

namespace rondo::pipeline {

// Signals are numbered: the input is 0, and the results of each stage follow.
struct Plan {
  struct Step {
    Stage stage;
    std::vector<size_t> takes;
    std::string origin;  // For errors and listings.
  };

  // Throws graph::BuildError, which names the stage at fault. The members are all that the config
  // names.
  static Plan Of(const v1::ModelConfig& config, Members members);

  // Adds the nodes of one step. Gives the outputs, and replaces the states by their next values.
  std::vector<Value> Build(const Context& context, const Value& audio,
                           std::span<Value> states) const;

  std::vector<Step> steps;
  std::vector<Signal> signals;
  std::vector<std::pair<std::string, size_t>> outputs;
  int64_t frame = 1;  // The fewest samples of which every stage makes whole rows.
};

}  // namespace rondo::pipeline

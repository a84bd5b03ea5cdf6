// The stages of a pipeline of tensors in order, and what each one takes.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "server/loader/pipeline/tensor_stage.h"

namespace rondo::pipeline {

// Tensors are numbered: first the inputs, and then the outputs of each stage.
struct TensorPlan {
  struct Step {
    TensorStage stage;
    std::vector<size_t> takes;
    std::string origin;  // For errors and listings.
  };

  // Throws graph::BuildError, which names the stage at fault.
  static TensorPlan Of(const v1::ModelConfig& config, Members members);

  // Adds the nodes of one call. Gives the outputs, and replaces the states by their next values.
  std::vector<Value> Build(const Context& context, std::vector<Value> inputs,
                           std::span<Value> states) const;

  std::vector<Step> steps;
  std::vector<size_t> gives;  // For each output.
  // After the config's inputs come the members' controls.
  Signature signature;
  std::vector<TritonInterface::Control> controls;
  std::map<std::string, Differentiable::Weight> weights;
};

}  // namespace rondo::pipeline

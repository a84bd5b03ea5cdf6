// Between the tensors that Triton's clients send and get, and a model's own.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "server/model/triton_interface.h"
#include "server/rpc/inference/membership.h"

namespace rondo {

std::vector<Port> ListedInputs(const Model& model);
std::vector<Port> ListedOutputs(const Model& model);

// For one request. It outlives the inputs that it has added.
class TritonTensors {
 public:
  // Reshapes them, and adds the controls and first states that they lack.
  Status AdaptInputs(const Model& model, const Membership& sequence, NamedViews& inputs);
  // While the model lasts.
  void AdaptOutput(const std::string& name, Shape& shape) const;

 private:
  const TritonInterface::Reshapes* outputs_ = nullptr;
  std::list<Tensor> controls_;
};

}  // namespace rondo

#include "server/model/differentiable.h"

#include <ranges>

namespace rondo {

NamedTensors WeightsOf(const Model& model) {
  if (model.is_stack()) return model.stack().Parameters();
  NamedTensors tensors;
  for (const auto& [name, weight] : model.differentiable->weights)
    tensors[name] = Tensor::FromFloats(weight.shape, *weight.values);
  return tensors;
}

std::vector<std::string> GradientNames(const Model& model) {
  if (model.is_stack()) return model.stack().GradientNames();
  std::vector<std::string> names;
  if (!model.differentiable) return names;
  const auto add = [&](const Port& port) {
    if (IsFloat(port.type) && !port.name.empty()) names.push_back(GradientName(port.name));
  };
  const Signature& signature = model.callers_signature();
  for (const Port& input : signature.inputs) add(input);
  for (const Port& state : signature.states) add(state);
  for (const std::string& name : model.differentiable->weights | std::views::keys)
    names.push_back(GradientName(name));
  return names;
}

}  // namespace rondo

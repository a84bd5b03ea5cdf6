#include "server/rpc/inference/triton_tensors.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "server/model/first_states.h"
#include "server/model/rearrange.h"

namespace rondo {
namespace {

using Control = TritonInterface::Control;

// Triton's configs allow no empty `dims`. So its clients send [B, 1] for an input whose only axis
// is the batch, and [1] or [1, 1] for a scalar.
void DropPaddingAxes(const Model& model, NamedViews& inputs) {
  std::vector<Port> ports = FirstStatePorts(model);
  std::ranges::copy(model.signature.inputs, std::back_inserter(ports));
  if (model.is_stack() && model.stack().bindings.empty())
    ports.push_back({"lengths", DType::kI64, {kAnySize}});
  for (const Port& port : ports) {
    const auto found = inputs.find(port.name);
    if (found == inputs.end()) continue;
    Shape& shape = found->second.shape;
    if (port.shape.size() == 1 && shape.size() == 2 && shape[1] == 1) shape.pop_back();
    if (port.shape.empty() && (shape == Shape{1} || shape == Shape{1, 1})) shape.clear();
  }
}

// It changes nothing and returns false where one is not as the config has it. Such a caller knows
// the file's own shapes.
bool Reshape(const TritonInterface::Reshapes& reshapes, NamedViews& inputs) {
  std::vector<std::pair<Shape*, Shape>> changes;
  for (const auto& [name, shapes] : reshapes) {
    const auto input = inputs.find(name);
    if (input == inputs.end()) continue;
    std::optional<Shape> inner = shapes.Inward(input->second.shape);
    if (!inner) return false;
    changes.emplace_back(&input->second.shape, *std::move(inner));
  }
  for (auto& [shape, inner] : changes) *shape = std::move(inner);
  return true;
}

// A request of no sequence is the last of one whose id is 0.
Result<Tensor> ValueOf(const Control& control, const Membership& sequence) {
  const auto& [name, type, shape] = control.port;
  if (control.kind == Control::Kind::kEnd) {
    const double value = sequence.end || sequence.id.empty() ? control.yes : control.no;
    return Converted({DType::kF64, shape, {reinterpret_cast<const char*>(&value), sizeof(value)}},
                     type);
  }
  if (!sequence.number) {
    return Invalid("the model's input {} gets the sequence_id, so that needs to be an integer",
                   Quoted(name));
  }
  // An i32 gets the low bits, as in Triton.
  return Tensor{
      type,
      shape,
      {reinterpret_cast<const char*>(&*sequence.number), static_cast<size_t>(SizeOf(type))}};
}

}  // namespace

std::vector<Port> ListedInputs(const Model& model) {
  std::vector<Port> ports = model.listed_signature().inputs;
  if (!model.triton) return ports;
  const auto is_control = [&](const Port& port) {
    return std::ranges::any_of(model.triton->controls,
                               [&](const Control& at) { return at.port.name == port.name; });
  };
  if (!model.triton->lists_controls) std::erase_if(ports, is_control);
  return TritonInterface::Outer(std::move(ports), model.triton->inputs);
}

std::vector<Port> ListedOutputs(const Model& model) {
  const std::vector<Port>& ports = model.listed_signature().outputs;
  return model.triton ? TritonInterface::Outer(ports, model.triton->outputs) : ports;
}

Status TritonTensors::AdaptInputs(const Model& model, const Membership& sequence,
                                  NamedViews& inputs) {
  if (const TritonInterface* triton = model.triton.get()) {
    if (Reshape(triton->inputs, inputs)) outputs_ = &triton->outputs;
    for (const Control& control : triton->controls) {
      if (inputs.contains(control.port.name)) continue;
      RONDO_ASSIGN(Tensor value, ValueOf(control, sequence));
      inputs[control.port.name] = controls_.emplace_back(std::move(value)).view();
    }
    for (const auto& [name, state] : triton->first_states) {
      if (sequence.start) inputs.try_emplace(name, state.view());
    }
  }
  DropPaddingAxes(model, inputs);
  return {};
}

void TritonTensors::AdaptOutput(const std::string& name, Shape& shape) const {
  if (outputs_ == nullptr) return;
  if (const auto found = outputs_->find(name); found != outputs_->end())
    shape = found->second.Outward(shape).value_or(shape);
}

}  // namespace rondo

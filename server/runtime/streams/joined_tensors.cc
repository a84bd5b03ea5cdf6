#include "server/runtime/streams/joined_tensors.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <vector>

#include "base/text.h"
#include "server/model/first_states.h"

namespace rondo {
namespace {

// Such a stack has Forward's [steps, batch] by name, and neither axis in a Call of chunks.
bool HasForwardsNames(const Model& model) {
  return model.is_stack() && model.stack().bindings.empty();
}

// One step of a stack is one step in time, of a batch of one.
std::vector<Port> StepPorts(const Model& model) {
  std::vector<Port> ports = model.signature.inputs;
  if (!model.is_stack()) return ports;
  for (Port& port : ports) std::ranges::replace(port.shape, kAnySize, 1);
  return ports;
}

// Gives each tensor an axis of `count`, each of which is a `unit`. A name that no port has is left
// for the model's own checks.
Result<NamedViews> Split(const Model& model, std::span<const Port> ports, NamedViews tensors,
                         int64_t count, std::string_view unit) {
  for (const Port& port : ports) {
    const auto found = tensors.find(port.name);
    if (found == tensors.end()) continue;
    if (port.type == DType::kBool && found->second.type != DType::kBool) {
      return Invalid("{} has type {}; model {} needs bool", Quoted(port.name),
                     Name(found->second.type), Quoted(model.name));
    }
    Shape& shape = found->second.shape;
    Shape own = shape;
    if (!own.empty()) own[0] /= count;
    if (port.shape.empty() && own == Shape{1}) own.clear();
    if (!Fits(own, port)) {
      return Invalid(
          "{} has shape {} for {} {}{}; model {} needs {} for each, joined along the "
          "first axis",
          Quoted(port.name), ShapeText(shape), count, unit, count == 1 ? "" : "s",
          Quoted(model.name), ShapeText(port.shape));
    }
    shape = {count};
    shape.insert(shape.end(), own.begin(), own.end());
  }
  return tensors;
}

}  // namespace

Result<Call> CheckJoinedChunks(const Model& model, const NamedViews& inputs, int64_t steps,
                               int64_t chunks, const CallLimits& limits) {
  RONDO_ASSIGN(NamedViews split, Split(model, StepPorts(model), inputs, steps, "step"));
  if (const auto x = split.find("x"); x != split.end() && HasForwardsNames(model)) {
    Shape& shape = x->second.shape;
    shape.erase(shape.begin() + 1, shape.begin() + 3);
  }
  return Call::CheckChunks(model, split, steps, chunks, limits);
}

Result<std::string> JoinedFirstStates(const Model& model, const NamedViews& inputs,
                                      int64_t sequences, const CallLimits& limits) {
  RONDO_ASSIGN(const NamedViews split,
               Split(model, FirstStatePorts(model), inputs, sequences, "sequence"));
  return FirstStates(model, split, sequences, limits);
}

void JoinOutputs(const Model& model, NamedTensors& outputs) {
  for (Tensor& tensor : outputs | std::views::values) {
    Shape& shape = tensor.shape;
    if (HasForwardsNames(model)) {
      if (!model.signature.last_step) shape.insert(shape.begin() + 1, 1);
    } else if (shape.size() > 1) {
      shape[1] *= shape[0];
      shape.erase(shape.begin());
    }
  }
}

}  // namespace rondo

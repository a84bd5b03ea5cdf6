#include "server/model/signature.h"

#include <algorithm>

#include "base/text.h"

namespace rondo {

int64_t Signature::overlap() const {
  const bool has = !states.empty() && states.back().kind == StatePort::Kind::kOverlap;
  return has ? Elements(states.back().shape) : 0;
}

std::vector<Port> Signature::StoredStates(int64_t batch) const {
  std::vector<Port> stored;
  for (const StatePort& state : states) {
    const bool floats = IsFloat(state.type) || state.type == DType::kBool;
    stored.push_back({state.name, floats ? DType::kF32 : DType::kI64, state.shape});
    if (state.batch_axis) stored.back().shape[*state.batch_axis] *= batch;
  }
  return stored;
}

std::optional<Shape> Signature::StepShape(int64_t width) const {
  Shape shape = inputs[0].shape;
  if (batch_axis) shape[batch_axis->axis] = 1;
  const auto open = std::ranges::find_last(shape, kAnySize).begin();
  std::ranges::replace(shape, kAnySize, 1);
  if (open != shape.end() && Elements(shape) > 0) *open = width / Elements(shape);
  return Elements(shape) == width && width > 0 ? std::optional(shape) : std::nullopt;
}

Result<Shape> OverlapShape(const Signature& signature, Shape input, int64_t batch) {
  if (Elements(input) != batch * input.back()) {
    return Invalid("input {} has shape {}; a sequence needs a batch of 1",
                   Quoted(signature.inputs[0].name), ShapeText(input));
  }
  input.back() = signature.overlap();
  return input;
}

Status CheckNextState(const Port& state, const Shape& next) {
  if (Elements(next) == Elements(state.shape)) return {};
  return Invalid(
      "the graph gives {} for the next state of {}, which is {}; a sequence needs a batch of 1, "
      "and a config that pairs each state with its next value",
      ShapeText(next), Quoted(state.name), ShapeText(state.shape));
}

int64_t BytesOf(const Port& port) { return Elements(port.shape) * SizeOf(port.type); }

int64_t BytesOf(const std::vector<Port>& ports) {
  int64_t bytes = 0;
  for (const Port& port : ports) bytes += BytesOf(port);
  return bytes;
}

}  // namespace rondo

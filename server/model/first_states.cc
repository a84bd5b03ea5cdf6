#include "server/model/first_states.h"

#include <algorithm>
#include <cstring>
#include <ranges>
#include <utility>
#include <vector>

#include "base/text.h"
#include "server/model/pipeline.h"
#include "server/model/rearrange.h"

namespace rondo {
namespace {

// A tensor that a caller may give, and where it lies in a stored state.
struct Part {
  Port port;
  DType stored = DType::kF32;
  int64_t offset = 0;
};

// A stack from an ONNX file also takes its states under the file's names.
void AddBoundParts(const BareStack& stack, std::vector<Part>& parts) {
  const int64_t layer_bytes = stack.spec.hidden_size * SizeOf(DType::kF32);
  std::vector<Part> bound;
  for (const Binding& binding : stack.bindings) {
    if (binding.role != Binding::Role::kH0 && binding.role != Binding::Role::kC0) continue;
    const Part& whole = parts[binding.role == Binding::Role::kH0 ? 0 : 1];
    bound.push_back({{binding.name, binding.type, binding.ShapeAt(1, 1)},
                     DType::kF32,
                     whole.offset + binding.first * layer_bytes});
  }
  if (!bound.empty()) parts = std::move(bound);
}

std::vector<Part> PartsOf(const Signature& signature, int64_t batch) {
  std::vector<Part> parts;
  int64_t offset = 0;
  for (const auto& [state, stored] :
       std::views::zip(signature.states, signature.StoredStates(batch))) {
    if (state.kind == StatePort::Kind::kOverlap) continue;
    parts.push_back({{state.name, state.type, stored.shape}, stored.type, offset});
    offset += BytesOf(stored);
  }
  return parts;
}

std::vector<Part> PartsByName(const Model& model) {
  std::vector<Part> parts = PartsOf(model.signature, 1);
  if (model.is_stack()) AddBoundParts(model.stack(), parts);
  return parts;
}

Status CheckHeldInputs(const Model& model, const NamedViews& given) {
  for (const StatePort& state : model.signature.states) {
    if (state.kind != StatePort::Kind::kHeld || given.contains(state.name)) continue;
    return Invalid("input {} is missing; model {} needs it once, when a sequence begins",
                   Quoted(state.name), Quoted(model.name));
  }
  return {};
}

Result<const Part*> FindPart(const Model& model, std::span<const Part> parts,
                             const std::string& name, const TensorView& tensor, Shape shape) {
  const auto name_of = [](const Part& part) { return Quoted(part.port.name); };
  const auto part = std::ranges::find(parts, name, [](auto& at) -> auto& { return at.port.name; });
  if (part == parts.end()) {
    return Invalid("model {} has no state or held input {}; it has {}", Quoted(model.name),
                   Quoted(name), Abridged(parts | std::views::transform(name_of)));
  }
  shape.insert(shape.end(), part->port.shape.begin(), part->port.shape.end());
  if (IsFloat(tensor.type) == IsFloat(part->port.type) && tensor.shape == shape) return &*part;
  return Invalid("{} is {} {}; model {} needs {} {}", Quoted(name), Name(tensor.type),
                 ShapeText(tensor.shape), Quoted(model.name), Name(part->port.type),
                 ShapeText(shape));
}

Status CheckStateBytes(const Signature& signature, int64_t batch, int64_t count,
                       const CallLimits& limits) {
  const int64_t bytes = BytesOf(signature.StoredStates(batch));
  if (bytes <= limits.message_bytes / std::max<int64_t>(count, 1)) return {};
  return Fail(Code::kResourceExhausted,
              "{} first states would have {} bytes each; the limit is {} in all "
              "(--max-message-bytes)",
              count, bytes, limits.message_bytes);
}

// Each tensor has the axes `leading`, which count the sequences, before those of its part.
Result<std::string> Assemble(const Model& model, std::span<const Part> parts,
                             const NamedViews& given, const Shape& leading, int64_t batch,
                             const CallLimits& limits) {
  const int64_t count = Elements(leading);
  RONDO_TRY(CheckStateBytes(model.signature, batch, count, limits));
  std::string first = ConfiguredFirstState(model.signature, batch), states;
  first.resize(BytesOf(model.signature.StoredStates(batch)));
  for (int64_t row = 0; row < count; ++row) states += first;
  for (const auto& [name, tensor] : given) {
    RONDO_ASSIGN(const Part* part, FindPart(model, parts, name, tensor, leading));
    const Tensor values = Converted(tensor, part->stored);
    const int64_t bytes = Elements(part->port.shape) * SizeOf(part->stored);
    for (int64_t row = 0; row < count; ++row) {
      std::memcpy(&states[row * first.size() + part->offset], &values.bytes[row * bytes], bytes);
    }
  }
  return states;
}

}  // namespace

std::vector<Port> FirstStatePorts(const Model& model) {
  if (model.pipeline) return {{Pipeline::kRateInput, DType::kI64, {}}};
  return PartsByName(model) | std::views::transform(&Part::port) | std::ranges::to<std::vector>();
}

std::string StateAfterReset(const Signature& signature, std::string_view state) {
  if (!std::ranges::contains(signature.states, StatePort::Kind::kHeld, &StatePort::kind)) return "";
  std::string first = signature.first_state;
  first.resize(state.size());
  int64_t offset = 0;
  for (const auto& [port, stored] : std::views::zip(signature.states, signature.StoredStates())) {
    if (port.kind == StatePort::Kind::kHeld) state.copy(&first[offset], BytesOf(stored), offset);
    offset += BytesOf(stored);
  }
  return first;
}

Result<std::string> FirstStates(const Model& model, const NamedViews& given, int64_t count,
                                const CallLimits& limits) {
  RONDO_TRY(CheckHeldInputs(model, given));
  if (given.empty()) return "";
  return Assemble(model, PartsByName(model), given, {count}, 1, limits);
}

Result<std::string> FirstStates(const Model& model, const std::optional<TensorView>& h0,
                                const std::optional<TensorView>& c0, int64_t count,
                                const CallLimits& limits) {
  RONDO_TRY(CheckState(model, "h0", h0, count, 0));
  RONDO_TRY(CheckState(model, "c0", c0, count, 1));
  if (!h0 && !c0) return FirstStates(model, {}, count, limits);
  NamedTensors swapped;
  NamedViews given;
  for (const auto& [name, state] : {std::pair("h0", &h0), {"c0", &c0}}) {
    if (!*state) continue;
    const Shape& shape = (*state)->shape;
    Tensor& by_sequence = swapped[name] = SwapAxes(**state, 1, shape[0], count);
    by_sequence.shape = {count, shape[0], shape[2]};
    given[name] = by_sequence.view();
  }
  return Assemble(model, PartsOf(model.signature, 1), given, {count}, 1, limits);
}

Result<std::string> FirstStateOfCall(const Model& model, const NamedViews& given, int64_t batch,
                                     const CallLimits& limits) {
  RONDO_TRY(CheckHeldInputs(model, given));
  if (given.empty() && model.signature.first_state.empty()) return "";
  return Assemble(model, PartsOf(model.signature, batch), given, {}, batch, limits);
}

std::string ConfiguredFirstState(const Signature& signature, int64_t batch) {
  const auto is_zero = [](const StatePort& state) { return state.first.empty(); };
  if (std::ranges::all_of(signature.states, is_zero)) return "";
  std::string whole;
  for (const auto& [state, stored] : std::views::zip(signature.states, signature.StoredStates())) {
    std::vector<double> values = state.first;
    values.resize(Elements(stored.shape));
    const Tensor one =
        Converted({DType::kF64,
                   stored.shape,
                   {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double)}},
                  stored.type);
    whole += state.batch_axis ? Concatenate(std::vector(batch, one.view()), *state.batch_axis).bytes
                              : one.bytes;
  }
  return whole;
}

}  // namespace rondo

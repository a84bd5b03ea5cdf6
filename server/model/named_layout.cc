// Calls whose tensors go by the model's own names.
#include <algorithm>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/model/audio_chunks.h"
#include "server/model/bindings.h"
#include "server/model/call.h"
#include "server/model/first_states.h"
#include "server/model/widths.h"

namespace rondo {
namespace {

std::vector<std::string> NamesOf(std::span<const Port> ports) {
  return ports | std::views::transform(&Port::name) | std::ranges::to<std::vector>();
}

// The inputs that a call may have besides those that it needs.
std::vector<std::string> OptionalInputs(const Model& model) {
  if (model.is_stack()) return OptionalInputsOf(model.stack());
  std::vector<std::string> names;
  for (const StatePort& state : model.signature.states) {
    if (state.kind != StatePort::Kind::kOverlap) names.push_back(state.name);
  }
  return names;
}

Status CheckKnown(const Model& model, std::string_view what, const std::string& name,
                  std::span<const std::string> known) {
  if (std::ranges::contains(known, name)) return {};
  return Invalid("model {} has no {} {}; it has {}", Quoted(model.name), what, Quoted(name),
                 Abridged(known | std::views::transform(Quoted)));
}

Status CheckInputNames(const Model& model, const NamedViews& inputs) {
  std::vector<std::string> known = NamesOf(model.signature.inputs);
  std::ranges::move(OptionalInputs(model), std::back_inserter(known));
  for (const std::string& name : inputs | std::views::keys)
    RONDO_TRY(CheckKnown(model, "input", name, known));
  return {};
}

// Adds each input of a graph, which has the call's leading axes before its own. A stream's may
// have any type of the port's kind.
Status AddGraphInputs(const Model& model, const NamedViews& inputs, Call& call) {
  for (Port port : model.signature.inputs) {
    port.shape.insert(port.shape.begin(), call.leading.begin(), call.leading.end());
    const auto found = inputs.find(port.name);
    if (!call.leading.empty() && found != inputs.end() &&
        IsFloat(found->second.type) == IsFloat(port.type)) {
      port.type = found->second.type;
    }
    RONDO_ASSIGN(const TensorView tensor, TakeInput(model, port, inputs));
    const Shape& step = call.step_shapes.emplace_back(
        tensor.shape.begin() + std::ssize(call.leading), tensor.shape.end());
    // Its other sizes would cost the client nothing, and the graph might allocate by them.
    if (std::ranges::contains(step, 0)) {
      return Invalid("input {} has shape {}; a graph needs values", Quoted(port.name),
                     ShapeText(tensor.shape));
    }
    call.bytes += std::ssize(tensor.bytes);
    call.inputs[port.name] = tensor;
  }
  return CheckWidth(model, call, inputs);
}

void AddGraphOutputs(const Model& model, Call& call) {
  call.by_name = true;
  for (const Port& port : model.signature.outputs) {
    if (!std::ranges::contains(call.wanted, port.name)) continue;
    Shape& shape = call.outputs[port.name] = call.leading;
    for (const int64_t size : port.shape) shape.push_back(size == kAnySize ? 1 : size);
  }
  call.bytes += call.ReplyBytes();
}

Status AddGraphState(const Model& model, NamedViews given, Call::Place place,
                     const CallLimits& limits, Call& call) {
  std::erase_if(given, [&](const auto& at) { return call.inputs.contains(at.first); });
  call.gives_state = !given.empty();
  if (place == Call::Place::kLaterInSequence) return {};
  if (const auto& at = model.signature.batch_axis; at && place == Call::Place::kAlone)
    call.state_batch = call.step_shapes[at->input][at->axis];
  if (call.state_batch > limits.batch) {
    return Fail(Code::kResourceExhausted,
                "the inputs have a batch of {}; the limit is {} (--max-batch)", call.state_batch,
                limits.batch);
  }
  RONDO_ASSIGN(std::string state, FirstStateOfCall(model, given, call.state_batch, limits));
  if (state.empty()) return {};
  call.owned = std::make_shared<NamedTensors>();
  call.first_state = (*call.owned)["state"].bytes = std::move(state);
  return {};
}

}  // namespace

Status CheckWantedOutputs(const Model& model, std::span<const std::string> wanted) {
  if (wanted.empty()) return {};
  const std::vector<std::string> known = NamesOf(model.signature.outputs);
  for (const std::string& name : wanted) {
    RONDO_TRY(CheckKnown(model, "output", name, known));
    if (std::ranges::count(wanted, name) > 1)
      return Invalid("output {} is asked for twice", Quoted(name));
  }
  return {};
}

Result<Call> Call::CheckNamed(const Model& model, const NamedViews& inputs,
                              std::vector<std::string> wanted, Place place,
                              const CallLimits& limits) {
  if (Remainder none; model.pipeline)
    return CheckAudioRequest(model, inputs, std::move(wanted), place, true, none, limits);
  RONDO_TRY(CheckInputNames(model, inputs));
  RONDO_TRY(CheckWantedOutputs(model, wanted));
  if (wanted.empty()) wanted = NamesOf(model.signature.outputs);
  if (model.is_stack()) {
    RONDO_ASSIGN(Call call, BindCall(model, inputs, limits));
    call.wanted = std::move(wanted);
    return call;
  }
  Call call = WithoutSteps(model, limits);
  call.wanted = std::move(wanted);
  call.rows_fail_alone = false;
  call.lengths = {1};
  call.steps = call.tokens = 1;
  RONDO_TRY(AddGraphInputs(model, inputs, call));
  RONDO_TRY(AddGraphState(model, inputs, place, limits, call));
  AddGraphOutputs(model, call);
  return call;
}

Result<Call> Call::CheckChunks(const Model& model, const NamedViews& inputs, int64_t steps,
                               int64_t chunks, const CallLimits& limits) {
  if (model.is_stack()) return BindChunks(model, inputs, chunks, limits);
  const std::vector<std::string> known = NamesOf(model.signature.inputs);
  Call call = WithoutSteps(model, limits);
  call.leading = {steps};
  for (const std::string& name : inputs | std::views::keys)
    RONDO_TRY(CheckKnown(model, "input of a step", name, known));
  RONDO_TRY(AddGraphInputs(model, inputs, call));
  call.wanted = NamesOf(model.signature.outputs);
  AddGraphOutputs(model, call);
  return call;
}

Call::Outputs Call::ReadOutputs(const Model& model, NamedTensors reply) const {
  if (audio) reply = audio->Finish(reply, [](size_t) { return false; }).outputs;
  std::span<const Binding> bindings;
  if (model.is_stack()) bindings = model.stack().bindings;
  Outputs read;
  for (const std::string& name : wanted) {
    const auto binding = std::ranges::find_if(
        bindings, [&](const Binding& at) { return !at.is_input() && at.name == name; });
    read.emplace_back(name, binding == bindings.end()
                                ? std::move(reply[name])
                                : ReadBoundOutput(model.stack(), *this, *binding, reply));
  }
  return read;
}

}  // namespace rondo

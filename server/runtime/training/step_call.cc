#include "server/runtime/training/step_call.h"

#include <limits>
#include <ranges>

#include "base/text.h"
#include "server/model/bindings.h"
#include "server/model/gradients/graph_pass.h"
#include "server/model/training/optimizer.h"

namespace rondo {
namespace {

Status CheckObjective(const StepRequest& step) {
  const Request& request = step.request;
  const bool given = request.dy || request.dhn || request.dcn || !request.output_gradients.empty();
  if (step.loss && step.loss->kind == Loss::kMean && (request.targets || given))
    return Invalid("a loss that is the model's own output takes no targets or gradients");
  if (step.loss ? given || (!request.targets && step.loss->kind != Loss::kMean)
                : !given || request.targets)
    return Invalid("a step needs either a loss and its targets, or some of dy, dhn and dcn");
  return step.learning_rate ? CheckLearningRate(*step.learning_rate) : Status();
}

std::unexpected<Error> OtherBatch(const Tensor& carried, const Call& call) {
  return Invalid("the carried state is {}, and x has a batch of {}; begin anew without it",
                 ShapeText(carried.shape), call.batch() * call.state_batch);
}

// Its call runs forward, as far as its checks go, and so has y among its outputs.
Result<Call> OfStack(const Model& model, Request request, const NamedTensors* carried,
                     const CallLimits& limits) {
  RONDO_TRY(ByStackNames(model, request));
  if (carried != nullptr && (request.h0 || request.c0))
    return Invalid("a step that carries the state takes no h0 or c0");
  RONDO_ASSIGN(Call call, Call::Check(model, request, limits));
  if (carried == nullptr) return call;
  for (const auto& [name, tensor] : *carried) {
    if (!call.outputs.contains(name) || call.outputs[name] != tensor.shape)
      return OtherBatch(tensor, call);
    (name == "hn" ? request.h0 : request.c0) = tensor.view();
  }
  return Call::Check(model, request, limits);
}

// The name under which a graph's state is carried. A held input is not.
std::string CarriedName(const StatePort& state) {
  if (state.kind == StatePort::Kind::kHeld) return "";
  return state.kind == StatePort::Kind::kOverlap ? "rondo/overlap" : state.name;
}

Status Carry(const Model& model, const Request& request, const NamedTensors& carried, Call& call) {
  if (model.signature.states.empty())
    return Invalid("model {} has no state in its config, so a step carries none",
                   Quoted(model.name));
  const auto states = call.graph_pass->inputs | std::views::drop(model.signature.inputs.size());
  for (auto [state, given] : std::views::zip(model.signature.states, states)) {
    const std::string name = CarriedName(state);
    if (request.inputs && request.inputs->contains(name))
      return Invalid("a step that carries the state takes no {}", Quoted(name));
    if (!carried.contains(name)) continue;
    const Tensor& last = carried.at(name);
    if (Elements(last.shape) != Elements(given.shape)) return OtherBatch(last, call);
    given = {last.type, given.shape, last.bytes};
  }
  return {};
}

Result<Call> OfGraph(const Model& model, const Request& request, Pass pass,
                     const NamedTensors* carried, const CallLimits& limits) {
  RONDO_ASSIGN(Call call, CheckGraphPass(model, request, limits));
  if (carried != nullptr) RONDO_TRY(Carry(model, request, *carried, call));
  if (pass == Pass::kForward) {
    AskForNextStates(call);
    return call;
  }
  RONDO_TRY(AskForGradients(model, request, call));
  std::ranges::transform(model.signature.states,
                         call.graph_pass->reply_names.end() - std::ssize(model.signature.states),
                         CarriedName);
  return call;
}

}  // namespace

Result<Call> CheckStepCall(const Model& model, const StepRequest& step, Pass pass,
                           const NamedTensors& carried, const CallLimits& limits) {
  if (pass == Pass::kBackward) RONDO_TRY(CheckObjective(step));
  Request request = step.request;
  request.f32_reply = true;
  CallLimits own = limits;
  // A step's y goes into no message.
  if (pass == Pass::kBackward && model.is_stack())
    own.message_bytes = std::numeric_limits<int64_t>::max();
  const NamedTensors* from = step.carry_state ? &carried : nullptr;
  RONDO_ASSIGN(Call call, model.is_stack() ? OfStack(model, request, from, own)
                                           : OfGraph(model, request, pass, from, own));
  RONDO_TRY(CheckReplyBytes(call.batch() * model.state_bytes(), limits));
  call.pass = pass;
  return call;
}

}  // namespace rondo

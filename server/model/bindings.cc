#include "server/model/bindings.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/model/rearrange.h"

namespace rondo {
namespace {

using Order = Binding::Order;
using Role = Binding::Role;

constexpr std::array kInputGradients = {std::pair("dx", "grad.x"), std::pair("dh0", "grad.h0"),
                                        std::pair("dc0", "grad.c0")};

std::string OwnName(Role role) {
  constexpr std::array kNames = {"x", "lengths", "h0", "c0", "y", "hn", "cn"};
  return kNames.at(std::to_underlying(role));
}

const Binding& BindingOfX(const BareStack& stack) {
  return *std::ranges::find(stack.bindings, Role::kX, &Binding::role);
}

std::unexpected<Error> Missing(const Model& model, const std::string& input) {
  return Invalid("input {} is missing; model {} needs it", Quoted(input), Quoted(model.name));
}

Result<Request> ByOwnNames(const Model& model, const NamedViews& inputs) {
  const auto find = [&](const char* name) {
    return inputs.contains(name) ? std::optional(inputs.at(name)) : std::nullopt;
  };
  for (const auto& [name, tensor] : inputs) {
    if (IsFloat(tensor.type) || IsIndex(tensor.type)) continue;
    return Invalid("{} has type {}; it needs floats, i32 or i64", name, Name(tensor.type));
  }
  if (!inputs.contains("x")) return Missing(model, "x");
  return Request{
      .x = inputs.at("x"), .lengths = find("lengths"), .h0 = find("h0"), .c0 = find("c0")};
}

// Some exporters take token ids as floats.
TensorView AsTokenIds(const BareStack& stack, const TensorView& x, NamedTensors& owned) {
  if (!stack.embedding || IsIndex(x.type)) return x;
  return (owned["x"] = Converted(x, DType::kI64)).view();
}

void BindState(const StackSpec& spec, const Binding& binding, const TensorView& given,
               int64_t batch, NamedTensors& owned, Request& request) {
  Tensor& whole = owned[OwnName(binding.role)];
  if (whole.shape.empty())
    whole = Tensor::Zeros(DType::kF32, {spec.count(), batch, spec.hidden_size});
  Tensor part = Converted(given, DType::kF32);
  if (binding.order == Order::kBatchFirst) part = SwapAxes(part.view(), 1, batch, binding.count);
  std::ranges::copy(part.bytes,
                    whole.bytes.data() + binding.first * batch * spec.hidden_size * sizeof(float));
  (binding.role == Role::kH0 ? request.h0 : request.c0) = whole.view();
}

Result<Request> ByBindings(const Model& model, const NamedViews& inputs, const CallLimits& limits,
                           NamedTensors& owned) {
  const BareStack& stack = model.stack();
  const Binding& x = BindingOfX(stack);
  RONDO_ASSIGN(const TensorView given_x, TakeInput(model, x.port(), inputs));
  Request request{.x = AsTokenIds(stack, given_x, owned),
                  .batch_first = x.order == Order::kBatchFirst,
                  .f32_reply = true};
  RONDO_ASSIGN(const Call sized, Call::Check(model, request, limits));
  for (const Binding& binding : stack.bindings) {
    if (!binding.is_input() || binding.role == Role::kX) continue;
    if (binding.role != Role::kLengths && !inputs.contains(binding.name)) continue;  // It is zero.
    const Port port{binding.name, binding.type, binding.ShapeAt(sized.steps, sized.batch())};
    RONDO_ASSIGN(const TensorView given, TakeInput(model, port, inputs));
    if (binding.role != Role::kLengths) {
      BindState(stack.spec, binding, given, sized.batch(), owned, request);
    } else if (std::ranges::contains(given.ToIntegers(), 0)) {
      return Invalid("input {} has a length of 0, whose outputs ONNX leaves open",
                     Quoted(binding.name));
    } else {
      request.lengths = given;
    }
  }
  return request;
}

// Chunks by the file's name, as the stack's own x.
Result<TensorView> BoundChunks(const Model& model, const NamedViews& inputs, NamedTensors& owned) {
  const Binding& binding = BindingOfX(model.stack());
  const DType given = inputs.begin()->second.type;
  Port port{binding.name, IsFloat(given) == IsFloat(binding.type) ? given : binding.type,
            binding.ShapeAt(1, 1)};
  port.shape.insert(port.shape.begin(), kAnySize);
  RONDO_ASSIGN(TensorView x, TakeInput(model, port, inputs));
  x.shape.resize(1);
  if (!model.stack().embedding) x.shape.push_back(model.signature.input_size);
  return AsTokenIds(model.stack(), x, owned);
}

}  // namespace

Result<TensorView> TakeInput(const Model& model, const Port& port, const NamedViews& inputs) {
  const auto found = inputs.find(port.name);
  if (found == inputs.end()) return Missing(model, port.name);
  const TensorView& tensor = found->second;
  if (tensor.type == port.type && Fits(tensor.shape, port)) return tensor;
  return Invalid("input {} is {} {}; model {} needs {} {}", Quoted(port.name), Name(tensor.type),
                 ShapeText(tensor.shape), Quoted(model.name), Name(port.type),
                 ShapeText(port.shape));
}

std::vector<std::string> OptionalInputsOf(const BareStack& stack) {
  if (stack.bindings.empty()) return {"lengths", "h0", "c0"};
  std::vector<std::string> names;
  for (const Binding& binding : stack.bindings) {
    if (binding.is_input() && binding.carried) names.push_back(binding.name);
  }
  return names;
}

Status ByStackNames(const Model& model, Request& request) {
  if (request.inputs) {
    for (const std::string& name : *request.inputs | std::views::keys) {
      if (name == "x" || name == "lengths" || name == "h0" || name == "c0") continue;
      return Invalid(R"(model {} takes "x", "lengths", "h0" and "c0" here, and no {})",
                     Quoted(model.name), Quoted(name));
    }
    RONDO_ASSIGN(const Request own, ByOwnNames(model, *request.inputs));
    request.inputs.reset();
    request.x = own.x;
    request.h0 = own.h0;
    request.c0 = own.c0;
    if (own.lengths) request.lengths = own.lengths;
  }
  for (const auto& [name, gradient] : std::exchange(request.output_gradients, {})) {
    if (name != "y" && name != "hn" && name != "cn") {
      return Invalid(
          R"(there is a gradient at {}; model {} takes those at "y", "hn" and "cn" here)",
          Quoted(name), Quoted(model.name));
    }
    (name == "y" ? request.dy : name == "hn" ? request.dhn : request.dcn) = gradient;
  }
  return {};
}

Result<Call> CheckStackBackward(const Model& model, Request request, bool by_name,
                                const CallLimits& limits) {
  RONDO_TRY(CheckHasGradients(model));
  request.pass = Pass::kBackward;
  RONDO_TRY(ByStackNames(model, request));
  for (std::string_view& name : request.gradients) {
    for (const auto& [own, named] : kInputGradients) name = by_name && name == named ? own : name;
  }
  RONDO_ASSIGN(Call call, Call::Check(model, request, limits));
  // Token ids have no gradient of their own shape.
  if (by_name && call.token_ids && request.gradients.empty()) call.outputs.erase("dx");
  call.by_name = by_name;
  return call;
}

void NameGradients(NamedTensors& gradients) {
  for (const auto& [own, named] : kInputGradients) {
    if (auto found = gradients.extract(own)) gradients[named] = std::move(found.mapped());
  }
}

Result<Call> BindCall(const Model& model, const NamedViews& inputs, const CallLimits& limits) {
  const auto owned = std::make_shared<NamedTensors>();
  RONDO_ASSIGN(const Request request, model.stack().bindings.empty()
                                          ? ByOwnNames(model, inputs)
                                          : ByBindings(model, inputs, limits, *owned));
  RONDO_ASSIGN(Call call, Call::Check(model, request, limits));
  call.by_name = true;
  call.owned = owned;
  return call;
}

Result<Call> BindChunks(const Model& model, const NamedViews& inputs, int64_t chunks,
                        const CallLimits& limits) {
  const BareStack& stack = model.stack();
  const bool bound = !stack.bindings.empty();
  const std::string name = bound ? BindingOfX(stack).name : "x";
  if (inputs.size() != 1 || !inputs.contains(name)) {
    return Invalid("the chunks have {}; model {} takes {} alone",
                   Abridged(inputs | std::views::keys | std::views::transform(Quoted)),
                   Quoted(model.name), Quoted(name));
  }
  const auto owned = std::make_shared<NamedTensors>();
  RONDO_ASSIGN(const TensorView x, bound ? BoundChunks(model, inputs, *owned) : inputs.at(name));
  RONDO_ASSIGN(Call call, Call::CheckChunks(model, x, chunks, limits));
  call.by_name = true;
  call.owned = owned;
  if (!bound) call.wanted = {"y"};
  for (const Binding& binding : stack.bindings) {
    if (binding.role == Role::kY) call.wanted.push_back(binding.name);
  }
  return call;
}

Tensor ReadBoundOutput(const BareStack& stack, const Call& call, const Binding& binding,
                       const NamedTensors& reply) {
  Tensor tensor = reply.at(OwnName(binding.role));
  if (const bool of_chunks = call.leading.size() == 1; of_chunks) {
    tensor.shape.resize(1);
    std::ranges::copy(binding.ShapeAt(1, 1), std::back_inserter(tensor.shape));
    return tensor;
  }
  const int64_t steps = call.steps, batch = call.batch();
  const bool batch_first = binding.order == Order::kBatchFirst;
  if (binding.role != Role::kY) {
    tensor = Slice(tensor.view(), 0, binding.first, binding.count);
    if (batch_first) tensor = SwapAxes(tensor.view(), 1, binding.count, batch);
  } else if (!stack.last_step()) {
    if (batch_first != call.batch_first)
      tensor = SwapAxes(tensor.view(), 1, tensor.shape[0], tensor.shape[1]);
    if (binding.order == Order::kDirectionsFirst)
      tensor = SwapAxes(tensor.view(), steps, batch, stack.spec.directions);
  }
  tensor.shape = binding.ShapeAt(steps, batch);
  return tensor;
}

}  // namespace rondo

#include "server/model/gradients/graph_pass.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/model/differentiable.h"
#include "server/model/first_states.h"
#include "server/model/pipeline.h"

namespace rondo {
namespace {

// Whether it is differentiated as another graph than it runs as.
bool HasOwnGraph(const Model& model) { return &GraphSignature(model) != &model.signature; }

// What a graph's checks take in place of such a model.
Model AsGraph(const Model& model) {
  Model graph = Model::Of(GraphSignature(model), GraphSource(), "");
  graph.name = model.name;
  return graph;
}

Status CheckRecording(const Model& model, const Request& request) {
  if (request.inputs && request.inputs->size() == 1 &&
      IsFloat(request.inputs->begin()->second.type)) {
    return {};
  }
  return Invalid(
      R"(pipeline {} has gradients for a recording by the name "audio" alone, as floats )"
      "at its own rate of {}",
      Quoted(model.name), model.pipeline->sample_rate);
}

// The axes that a request by names has before those of the model's first input.
Shape LeadingAxes(const Signature& signature, const NamedViews& inputs) {
  const auto first = inputs.find(signature.inputs[0].name);
  if (first == inputs.end() || signature.states.empty()) return {};
  const Shape& shape = first->second.shape;
  const int64_t more = std::ssize(shape) - std::ssize(signature.inputs[0].shape);
  return more == 1 || more == 2 ? Shape(shape.begin(), shape.begin() + more) : Shape();
}

// Leaves the first state of each row in turn in `states`, or nothing for the model's own.
Result<Call> CheckSteps(const Model& model, const Request& request, const Shape& leading,
                        const CallLimits& limits, std::string& states) {
  const bool batch_first = request.batch_first && leading.size() == 2;
  const int64_t steps = leading[batch_first ? 1 : 0];
  const int64_t rows = leading.size() == 1 ? 1 : leading[batch_first ? 0 : 1];
  if (steps > limits.steps || rows > limits.batch) {
    return Fail(Code::kResourceExhausted,
                "the inputs have {} steps of {} rows; the limits are {} (--max-steps) and {} "
                "(--max-batch)",
                steps, rows, limits.steps, limits.batch);
  }
  NamedViews chunks, first;
  for (auto [name, tensor] : request.inputs.value_or(NamedViews())) {
    Shape& shape = tensor.shape;
    if (!std::ranges::contains(model.signature.inputs, name, &Port::name)) {
      if (leading.size() == 1) shape.insert(shape.begin(), 1);
      first[name] = tensor;
      continue;
    }
    if (!std::ranges::equal(shape | std::views::take(leading.size()), leading)) {
      return Invalid("input {} has shape {}; like {}, it needs to begin with {}", Quoted(name),
                     ShapeText(shape), Quoted(model.signature.inputs[0].name), ShapeText(leading));
    }
    *shape.erase(shape.begin(), shape.begin() + std::ssize(leading) - 1) = steps * rows;
    chunks[name] = tensor;
  }
  RONDO_ASSIGN(Call call, Call::CheckChunks(model, chunks, steps * rows, rows, limits));
  RONDO_ASSIGN(states, FirstStates(model, first, rows, limits));
  call.leading = leading;
  call.batch_first = batch_first;
  RONDO_TRY(call.SetLengths(request.lengths, steps, rows));
  call.rows_fail_alone = false;
  call.gives_state = !first.empty();
  return call;
}

// `states` is as above.
Result<Call> CheckInputs(const Model& model, const Request& request, const CallLimits& limits,
                         std::string& states) {
  if (!request.inputs) {
    Request forward{Pass::kForward, request.x, request.lengths, request.h0, request.c0};
    forward.batch_first = request.batch_first;
    forward.f32_reply = request.f32_reply;
    return Call::Check(model, forward, limits);
  }
  if (const Shape leading = LeadingAxes(model.signature, *request.inputs); !leading.empty())
    return CheckSteps(model, request, leading, limits, states);
  if (request.lengths) {
    return Invalid(
        "lengths are for several steps of a model with state; these inputs are one call "
        "of model {}",
        Quoted(model.name));
  }
  return Call::CheckNamed(model, *request.inputs, {}, Call::Place::kAlone, limits);
}

// From each row's states in turn, or from those that all rows begin with.
Status AddStates(const Signature& signature, std::string_view states, const CallLimits& limits,
                 GraphPass& pass) {
  const PassShape& shape = pass.shape;
  const std::vector<Port> ports = signature.StoredStates(shape.state_batch);
  const int64_t each = BytesOf(ports);
  if (each > limits.message_bytes / shape.rows()) {
    return Fail(Code::kResourceExhausted,
                "{} first states would have {} bytes each; the limit is {} in all "
                "(--max-message-bytes)",
                shape.rows(), each, limits.message_bytes);
  }
  int64_t offset = 0;
  for (Port port : ports) {
    const int64_t bytes = BytesOf(port);
    if (shape.leading.size() == 2) port.shape.insert(port.shape.begin(), shape.rows());
    Tensor all = Tensor::Zeros(port.type, port.shape);
    for (int64_t row = 0; row < shape.rows() && !states.empty(); ++row)
      states.copy(&all.bytes[row * bytes], bytes, (row * each) % states.size() + offset);
    offset += bytes;
    pass.inputs.push_back(pass.Own(std::move(all)));
  }
  return {};
}

// The name of each gradient that the pass can give, and otherwise an empty one.
std::vector<std::string> AllGradientNames(const Model& model, const PassShape& shape) {
  const Signature& signature = GraphSignature(model);
  std::vector<std::string> names;
  const auto add = [&](const Port& port) {
    names.push_back(IsFloat(port.type) && !port.name.empty() ? GradientName(port.name) : "");
  };
  std::ranges::for_each(signature.inputs, add);
  if (shape.as_y && !names[0].empty()) names[0] = "dx";
  std::ranges::for_each(signature.states, add);
  for (const std::string& name : model.differentiable->weights | std::views::keys)
    names.push_back(GradientName(name));
  return names;
}

std::string ListNames(const std::vector<std::string>& names) {
  return Abridged(names | std::views::filter(std::not_fn(&std::string::empty)) |
                  std::views::transform(Quoted) | std::ranges::to<std::vector>());
}

Status AddSeeds(const Model& model, const Request& request, Call& call) {
  GraphPass& pass = *call.graph_pass;
  if (request.dhn || request.dcn) {
    return Invalid(
        "model {} has its states' own names, so it takes no dhn or dcn; give the "
        "gradients by name",
        Quoted(model.name));
  }
  NamedViews seeds = request.output_gradients;
  if (request.dy && !pass.shape.as_y && GraphSignature(model).outputs.size() > 1)
    return Invalid("model {} has several outputs, so give their gradients by name",
                   Quoted(model.name));
  if (request.dy) seeds[pass.output_names[0]] = *request.dy;
  for (const auto& [name, seed] : seeds) {
    const auto found = std::ranges::find(pass.output_names, name);
    if (found == pass.output_names.end() || name.empty()) {
      return Invalid("there is a gradient at {}, but model {} has no such output; it has {}",
                     Quoted(name), Quoted(model.name), ListNames(pass.output_names));
    }
    pass.seeds[found - pass.output_names.begin()] = seed;
    pass.shape.seeded[found - pass.output_names.begin()] = true;
    call.bytes += std::ssize(seed.bytes);
  }
  return {};
}

}  // namespace

void GraphPass::OwnInputs() {
  const auto before = std::exchange(owned, {});
  for (TensorView& input : inputs) input = Own({input.type, input.shape, std::string(input.bytes)});
}

const Signature& GraphSignature(const Model& model) {
  return model.is_stack() ? model.differentiable->signature : model.callers_signature();
}

bool TakesGraphPass(const Model& model, const Request& request) {
  return !model.is_stack() || (request.inputs && model.from_onnx);
}

Result<Call> CheckGraphPass(const Model& model, const Request& request, const CallLimits& limits) {
  RONDO_TRY(CheckHasGradients(model));
  if (!model.differentiable) {
    return Fail(Code::kFailedPrecondition, "model {} has gradients only by x and dy",
                Quoted(model.name));
  }
  if (model.pipeline) RONDO_TRY(CheckRecording(model, request));
  std::string states;
  RONDO_ASSIGN(Call call, HasOwnGraph(model) ? CheckInputs(AsGraph(model), request, limits, states)
                                             : CheckInputs(model, request, limits, states));
  if (call.tokens == 0)
    return Invalid("the inputs have no steps; model {} needs one for this", Quoted(model.name));
  const Signature& signature = GraphSignature(model);
  GraphPass& pass = *(call.graph_pass = std::make_shared<GraphPass>());
  const auto [shortest, longest] = std::ranges::minmax(call.lengths);
  pass.shape = {call.step_shapes, call.state_batch,   call.leading,   call.batch_first,
                longest,          shortest < longest, !request.inputs};
  for (const Port& port : signature.inputs) {
    TensorView& input = pass.inputs.emplace_back(*call.input(port.name));
    if (request.inputs) input.shape = request.inputs->at(port.name).shape;
  }
  if (states.empty()) states = call.leading.empty() ? call.first_state : signature.first_state;
  RONDO_TRY(AddStates(signature, states, limits, pass));
  pass.output_names =
      signature.outputs | std::views::transform(&Port::name) | std::ranges::to<std::vector>();
  if (pass.shape.as_y) pass.output_names = {"y"};
  pass.reply_names = pass.output_names;
  for (const StatePort& state : signature.states)
    pass.output_names.push_back(
        std::ranges::contains(pass.output_names, state.output) ? "" : state.output);
  pass.reply_names.resize(pass.output_names.size());
  pass.seeds.resize(pass.output_names.size());
  pass.shape.seeded.resize(pass.output_names.size());
  pass.gradient_names.resize(pass.inputs.size() + model.differentiable->weights.size());
  pass.shape.wanted.resize(pass.gradient_names.size());
  if (pass.shape.as_y || request.f32_reply) pass.reply_type = call.reply_type;
  call.inputs.clear();
  call.first_state = {};
  call.owned = nullptr;
  return call;
}

void AskForNextStates(Call& call) { call.graph_pass->reply_names = call.graph_pass->output_names; }

Status AskForGradients(const Model& model, const Request& request, Call& call) {
  call.pass = Pass::kBackward;
  GraphPass& pass = *call.graph_pass;
  std::ranges::fill(pass.reply_names, "");
  RONDO_TRY(AddSeeds(model, request, call));
  const std::vector<std::string> names = AllGradientNames(model, pass.shape);
  for (const std::string_view wanted : request.gradients) {
    if (!wanted.empty() && std::ranges::contains(names, wanted)) continue;
    return Invalid("model {} has no gradient {}; it has {}", Quoted(model.name), Quoted(wanted),
                   ListNames(names));
  }
  for (size_t index = 0; index < names.size(); ++index) {
    const bool named =
        request.gradients.empty() || std::ranges::contains(request.gradients, names[index]);
    pass.shape.wanted[index] = named && !names[index].empty();
    pass.gradient_names[index] = named ? names[index] : "";
  }
  return {};
}

}  // namespace rondo

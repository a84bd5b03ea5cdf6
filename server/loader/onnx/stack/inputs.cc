#include "server/loader/onnx/stack/inputs.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "server/loader/onnx/file.h"

namespace rondo::onnx::stack {
namespace {

using Order = Binding::Order;
using Over = Loop::Over;
using Role = Binding::Role;

// For each value, the first input whose elements it depends on.
using Sources = std::map<std::string_view, Binding*>;

Binding* SourceOf(const Sources& sources, const Node& node, int index) {
  const auto found = index < node.input_size() ? sources.find(node.input(index)) : sources.end();
  return found == sources.end() ? nullptr : found->second;
}

// Counts the inputs that reach a recurrent node, which has `first` directions before it.
void AssignRoles(const Sources& sources, const Node& node, int64_t first) {
  for (const auto& [index, role] : {std::pair(kX, Role::kX),
                                    {kLengths, Role::kLengths},
                                    {kInitialH, Role::kH0},
                                    {kInitialC, Role::kC0}}) {
    Binding* input = SourceOf(sources, node, index);
    if (input == nullptr || (role == Role::kX && first > 0)) continue;
    if (input->count == 0) std::tie(input->role, input->first) = std::pair(role, first);
    input->count += DirectionsOf(node);
  }
}

Status Declare(const Value& value, bool token_ids, Binding& input) {
  if (input.count == 0)
    return Invalid("its input {} is no sequence, lengths or state", Quoted(input.name));
  if (std::cmp_greater(input.count, kLongestList))
    return Invalid("its input {} reaches too many layers", Quoted(input.name));
  RONDO_ASSIGN(const Port port, PortOf(value));
  const bool x = input.role == Role::kX, lengths = input.role == Role::kLengths;
  const bool typed =
      port.type == DType::kF32 ? !lengths : IsIndex(port.type) && (lengths || (x && token_ids));
  if (!typed || (x && port.shape.size() != (token_ids ? 2 : 3)) ||
      (x && !token_ids && port.shape[2] == kAnySize)) {
    return Invalid("its input {} is {} {}, unlike any of a native model in f32", Quoted(port.name),
                   Name(port.type), ShapeText(port.shape));
  }
  input.type = port.type;
  for (const int64_t size : port.shape)
    input.sizes.push_back({.factor = size == kAnySize ? 1 : size, .batch = size == kAnySize});
  return {};
}

Size SizeOf(const Binding::Size& size) { return {size.factor, size.steps, size.batch}; }

Symbol SymbolOf(const Binding& input, Size steps, Size batch) {
  Symbol symbol;
  for (const Binding::Size& size : input.sizes)
    symbol.shape.push_back(size.batch ? batch : SizeOf(size));
  Data data{.parts = {{input.role}}};
  Loop outer{Over::kSteps, input.role == Role::kX ? steps : Size{1}};
  if (input.role == Role::kH0 || input.role == Role::kC0) {
    outer = {Over::kParts, {input.count}};
    data.parts.clear();
    for (int64_t index = 0; index < input.count; ++index)
      data.parts.push_back({input.role, input.first + index});
  }
  const Size features{Fixed(Product(symbol.shape) / (outer.size * batch))};
  data.loops = {outer, {Over::kBatch, batch}, {Over::kFeatures, features}};
  if (input.order == Order::kBatchFirst) std::swap(data.loops[0], data.loops[1]);
  data.loops = Loops(data.loops);
  symbol.elements = data;
  return symbol;
}

}  // namespace

Result<Inputs> GuessInputs(const Graph& graph, std::span<const Node* const> nodes) {
  Inputs inputs;
  for (const Value& value : graph.input()) inputs.bindings.push_back({.name = value.name()});
  Sources sources;
  for (Binding& input : inputs.bindings) sources[input.name] = &input;
  int64_t directions = 0;
  for (const Node* node : nodes) {
    if (node->op_type() == "Shape" || node->op_type() == "Size") continue;
    Binding* source = SourceOf(sources, *node, 0);
    if (source == nullptr) {
      source = SourceOf(sources, *node, 1);
      inputs.token_ids |= source != nullptr && node->op_type() == "Gather";
    }
    if (IsRecurrent(*node)) {
      if (SourceOf(sources, *node, kW) != nullptr)
        return Invalid("the weights of its {} are inputs", node->op_type());
      AssignRoles(sources, *node, directions);
      directions += DirectionsOf(*node);
    }
    for (const std::string& output : node->output()) {
      if (!output.empty()) sources.emplace(output, source);
    }
  }
  for (int index = 0; index < graph.input_size(); ++index)
    RONDO_TRY(Declare(graph.input(index), inputs.token_ids, inputs.bindings[index]));
  if (!std::ranges::contains(inputs.bindings, Role::kX, &Binding::role))
    return Invalid("no input reaches its first recurrent layer");
  return inputs;
}

Trace BeginTrace(Inputs& inputs, Order x, Order states, const NamedTensors& constants) {
  std::vector<Binding::Size>& sizes =
      std::ranges::find(inputs.bindings, Role::kX, &Binding::role)->sizes;
  const size_t steps_axis = x == Order::kBatchFirst ? 1 : 0;
  std::swap(sizes[steps_axis].steps, sizes[steps_axis].batch);
  const Size steps = SizeOf(sizes[steps_axis]), batch = SizeOf(sizes[1 - steps_axis]);
  Trace trace{.constants = constants,
              .layers = Layers(steps, batch, inputs.token_ids ? 0 : sizes[2].factor)};
  for (Binding& input : inputs.bindings) {
    if (input.role == Role::kX) input.order = x;
    if (input.role == Role::kH0 || input.role == Role::kC0) {
      input.order = states;
      if (LoopsByAxis(SymbolOf(input, steps, batch)).empty())
        input.order = states == Order::kNative ? Order::kBatchFirst : Order::kNative;
    }
    trace.symbols[input.name] = SymbolOf(input, steps, batch);
  }
  return trace;
}

}  // namespace rondo::onnx::stack

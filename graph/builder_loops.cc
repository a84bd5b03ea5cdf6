// Loops, and graphs within graphs.
#include <algorithm>
#include <utility>

#include "graph/builder.h"

namespace rondo::graph {
namespace {

// Whether it is [count, size], with rows that are contiguous and evenly spaced.
bool HasEvenRows(const Value& value) {
  return value.view.axes[0].modes().size() <= 1 && value.view.axes[1].contiguous();
}

}  // namespace

View Builder::ViewAt(int32_t depth, const Value& value) {
  if (value.depth >= depth) return value.view;
  View view = ViewAt(depth - 1, value);
  if (!scopes_[depth].twins.contains(view.node)) {
    const Node& outer = scopes_[depth - 1].graph.nodes[view.node];
    Node twin{outer.as<Constant>() ? outer.kind : Node::Kind(), outer.type, outer.size};
    if (!outer.as<Constant>()) {
      std::vector<Port>& ports = scopes_[depth].graph.inputs;
      twin.kind = Input{static_cast<int32_t>(ports.size())};
      ports.push_back(PortFor(outer.type, outer.size));
      scopes_[depth].captured.push_back(
          {{view.node, 0, {Layout(outer.size, 1)}}, outer.type, depth - 1});
    }
    scopes_[depth].twins[view.node] = Append(depth, std::move(twin)).view.node;
  }
  view.node = scopes_[depth].twins[view.node];
  return view;
}

std::vector<Value> Builder::AddLoop(Loop loop, std::span<const Value> operands) {
  const auto depth = static_cast<int32_t>(scopes_.size() - 1);
  std::vector<Type> types;
  std::vector<int64_t> sizes;
  for (const Port& port : loop.body->outputs) {
    types.push_back(TypeOf(port.type));
    sizes.push_back(Elements(port.shape) * (std::ssize(sizes) < loop.carried ? 1 : loop.count));
    CheckShape({sizes.back()});
  }
  Node node{std::move(loop), Type::kFloat, 0, {}, origin_};
  for (const Value& operand : operands) node.operands.push_back(ViewAt(depth, operand));
  if (std::ranges::all_of(operands, [&](const Value& at) { return IsConstant(at); })) {
    for (const int64_t size : sizes) CountFolded(size * SizeOf(Type::kInteger), 0);
    return Folded(node, operands, types);
  }
  const View whole{Append(depth, std::move(node)).view.node};
  std::vector<Value> results;
  results.reserve(types.size());
  for (int32_t index = 0; index < std::ssize(types); ++index) {
    results.push_back(Append(depth, {ResultOf{index}, types[index], sizes[index], {whole}}));
  }
  return results;
}

std::vector<Value> Builder::Repeat(int64_t count, std::span<const Value> carried,
                                   std::span<const Value> scanned, const Body& body) {
  CheckShape({count});
  std::vector<Value> operands, inputs;
  std::vector<Order> orders;  // Of the slices' axes.
  for (const Value& first : carried) operands.push_back(Reshape(first, {first.size()}));
  for (const Value& all : scanned) {
    if (all.rank() == 0 || all.size(0) != count) {
      Throw(Code::kInvalidArgument, "a tensor of shape {} has not the loop's {} passes",
            ShapeText(all.shape()), count);
    }
    Order order = MemoryOrder({&all, 1});
    std::erase(order, 0);
    const Value rows = Group(all, {{0}, order});
    operands.push_back(HasEvenRows(rows) ? rows : Copy(rows));
    for (int64_t& axis : order) --axis;
    orders.push_back(std::move(order));
  }

  scopes_.emplace_back();
  std::vector<Shape> shapes;
  try {
    for (const Value& first : carried) {
      inputs.push_back(Reshape(AddInput(PortFor(first.type, first.size())), first.shape()));
    }
    for (size_t index = 0; index < scanned.size(); ++index) {
      Shape shape = scanned[index].shape();
      shape.erase(shape.begin());
      inputs.push_back(
          Arrange(AddInput(PortFor(scanned[index].type, Elements(shape))), shape, orders[index]));
    }
    const std::span<const Value> all = inputs;
    const std::vector<Value> outputs = body(all.first(carried.size()), all.subspan(carried.size()));
    for (size_t index = 0; index < carried.size(); ++index) {
      if (index >= outputs.size() || outputs[index].shape() != carried[index].shape() ||
          outputs[index].type != carried[index].type) {
        Throw(Code::kInvalidArgument, "a value of shape {} changes from pass to pass of its loop",
              ShapeText(carried[index].shape()));
      }
    }
    for (const Value& output : outputs) {
      AddOutput("", PortFor(output.type, 0).type, output);
      shapes.push_back(output.shape());
      if (shapes.size() > carried.size()) shapes.back().insert(shapes.back().begin(), count);
    }
  } catch (const BuildError&) {
    scopes_.pop_back();
    throw;
  }
  Scope scope = std::move(scopes_.back());
  scopes_.pop_back();
  Prune(scope.graph);

  std::vector<Value> results(carried.begin(), carried.end());
  if (count == 0 || shapes.empty()) {
    for (size_t index = carried.size(); index < shapes.size(); ++index) {
      results.push_back(Add(Gather{}, TypeOf(scope.graph.outputs[index].type), 0, {}));
    }
  } else {
    for (const Value& whole : scope.captured) {
      operands.push_back(Broadcast(whole, {count, whole.size()}));
    }
    results = AddLoop({count, static_cast<int32_t>(carried.size()),
                       std::make_shared<Graph>(std::move(scope.graph))},
                      operands);
  }
  for (size_t index = 0; index < shapes.size(); ++index) {
    results[index] = Reshape(results[index], shapes[index]);
  }
  return results;
}

std::vector<Value> Builder::RepeatRows(
    int64_t count, std::span<const Value> carried, std::span<const Value> operands,
    const std::function<std::vector<Value>(std::span<const Value>)>& body) {
  std::vector<Value> scanned;
  const auto is_scanned = [](const Value& at) { return !at.view.axes[0].broadcast(); };
  for (const Value& operand : operands) {
    if (is_scanned(operand)) scanned.push_back(operand);
  }
  return Repeat(count, carried, scanned, [&](auto given, auto slices) {
    std::vector<Value> inputs(given.begin(), given.end());
    size_t next = 0;
    for (const Value& operand : operands) {
      inputs.push_back(is_scanned(operand) ? slices[next++] : Slice(operand, 0, 0, 1));
    }
    std::vector<Value> outputs = body(inputs);
    for (size_t index = 0; index < given.size(); ++index) {
      outputs[index] = Reshape(outputs[index], given[index].shape());
    }
    return outputs;
  });
}

std::vector<Value> Builder::CallNode(const Node& node, std::span<const std::vector<Value>> earlier,
                                     std::span<const Value> inputs, const Rule& rule) {
  origin_ = node.origin;
  if (const auto* result = node.as<ResultOf>())
    return {earlier[node.operands[0].node][result->output]};
  if (const auto* constant = node.as<Constant>())
    return {Shared({node.size}, node.type, constant->values)};
  if (const auto* input = node.as<Input>()) {
    if (inputs[input->port].type != node.type) {
      Throw(Code::kInvalidArgument, "an input has another type than its graph takes");
    }
    return {Reshape(inputs[input->port], {node.size})};
  }
  std::vector<Value> operands;
  operands.reserve(node.operands.size());
  for (const View& view : node.operands) operands.push_back(Select(earlier[view.node][0], view));
  if (std::vector<Value> other = rule ? rule(node, operands) : std::vector<Value>(); !other.empty())
    return other;
  const std::span<const Value> all = operands;
  if (const auto* loop = node.as<Loop>()) {
    return RepeatRows(loop->count, all.first(loop->carried), all.subspan(loop->carried),
                      [&](std::span<const Value> own) { return Call(*loop->body, own, rule); });
  }
  if (const auto* layer = node.as<TrainedRecurrence>()) {
    return Recur(layer->spec, all[0], all.subspan(1, all.size() - 5), all.last(4));
  }
  if (const auto* gradient = node.as<RecurrenceGradient>())
    return RecurBackward(operands[0], all.subspan(1), gradient->of_weights);
  if (node.as<Gather>() && operands[0].view.axes[0].modes().size() > 1) {
    operands[0] = Select(Copy(earlier[node.operands[0].node][0]), node.operands[0]);
  }
  return {Add(node.kind, node.type, node.size, operands)};
}

std::vector<Value> Builder::Call(const Graph& graph, std::span<const Value> inputs,
                                 const Rule& rule) {
  const std::string origin = origin_;
  std::vector<std::vector<Value>> values;
  values.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) values.push_back(CallNode(node, values, inputs, rule));
  origin_ = origin;
  std::vector<Value> outputs;
  outputs.reserve(graph.results.size());
  for (const View& view : graph.results) outputs.push_back(Select(values[view.node][0], view));
  return outputs;
}

Graph Rewritten(const Graph& graph, const std::function<Builder::Rule(Builder&)>& make_rule) {
  Builder builder;
  std::vector<Value> inputs;
  inputs.reserve(graph.inputs.size());
  for (const Port& port : graph.inputs) inputs.push_back(builder.AddInput(port));
  const std::vector<Value> outputs = builder.Call(graph, inputs, make_rule(builder));
  for (size_t index = 0; index < outputs.size(); ++index) {
    builder.AddOutput(graph.outputs[index].name, graph.outputs[index].type, outputs[index]);
  }
  Graph rewritten = std::move(builder).Finish();
  rewritten.states = graph.states;
  return rewritten;
}

}  // namespace rondo::graph

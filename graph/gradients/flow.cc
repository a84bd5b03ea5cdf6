#include "graph/gradients/flow.h"

#include <algorithm>
#include <map>

namespace rondo::graph {
namespace {

using Marks = std::vector<bool>;

bool IsSmooth(Op op, size_t operand) {
  if (op == Op::kSelect) return operand > 0;
  return op != Op::kSign && op != Op::kFloor && op != Op::kCeil && op != Op::kRound &&
         op != Op::kDetach && op != Op::kRandom && (op < Op::kLess || op > Op::kEqual);
}

bool Passes(const Graph& graph, const Node& node, size_t operand) {
  const auto* map = node.as<Map>();
  return node.type == Type::kFloat &&
         graph.nodes[node.operands[operand].node].type == Type::kFloat &&
         (map == nullptr || IsSmooth(map->op, operand));
}

Marks FindActive(const Graph& graph, const Marks& inputs);
Marks FindUseful(const Graph& graph, const Marks& outputs);

// Each of these two gives the marks of a loop's body, which hold in some pass.

Flow::Ports ActiveInLoop(const Node& node, const Marks& outside) {
  const Loop& loop = *node.as<Loop>();
  Flow::Ports ports;
  for (const View& operand : node.operands) ports.inputs.push_back(outside[operand.node]);
  for (Marks before; before != ports.inputs;) {
    before = ports.inputs;
    const Marks active = FindActive(*loop.body, before);
    ports.outputs.clear();
    for (const View& result : loop.body->results) ports.outputs.push_back(active[result.node]);
    for (int32_t index = 0; index < loop.carried; ++index)
      ports.inputs[index] = before[index] || ports.outputs[index];
  }
  return ports;
}

Flow::Ports UsefulInLoop(const Graph& graph, NodeId id, const Marks& outside) {
  const Loop& loop = *graph.nodes[id].as<Loop>();
  const Graph& body = *loop.body;
  Flow::Ports ports{Marks(body.inputs.size()), Marks(body.outputs.size())};
  for (size_t at = id; at < graph.nodes.size(); ++at) {
    const auto* result = graph.nodes[at].as<ResultOf>();
    if (result != nullptr && graph.nodes[at].operands[0].node == id && outside[at])
      ports.outputs[result->output] = true;
  }
  for (Marks before; before != ports.outputs;) {
    before = ports.outputs;
    const Marks useful = FindUseful(body, before);
    for (size_t at = 0; at < body.nodes.size(); ++at) {
      const auto* input = body.nodes[at].as<Input>();
      if (input == nullptr || !useful[at]) continue;
      ports.inputs[input->port] = true;
      if (input->port < loop.carried) ports.outputs[input->port] = true;
    }
  }
  return ports;
}

Marks FindActive(const Graph& graph, const Marks& inputs) {
  Marks active;
  std::map<NodeId, Marks> results;  // Of each loop.
  for (const Node& node : graph.nodes) {
    bool own = false;
    for (size_t operand = 0; operand < node.operands.size(); ++operand)
      own = own || (active[node.operands[operand].node] && Passes(graph, node, operand));
    if (const auto* input = node.as<Input>())
      own = inputs[input->port] && node.type == Type::kFloat;
    if (node.as<Loop>() && own)
      results[static_cast<NodeId>(active.size())] = ActiveInLoop(node, active).outputs;
    if (const auto* result = node.as<ResultOf>(); result && results.contains(node.operands[0].node))
      own = results[node.operands[0].node][result->output];
    active.push_back(own);
  }
  return active;
}

Marks FindUseful(const Graph& graph, const Marks& outputs) {
  Marks useful(graph.nodes.size());
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (outputs[index]) useful[graph.results[index].node] = true;
  }
  for (auto id = static_cast<NodeId>(graph.nodes.size()); id-- > 0;) {
    if (!useful[id]) continue;
    const Node& node = graph.nodes[id];
    const Marks read = node.as<Loop>() ? UsefulInLoop(graph, id, useful).inputs
                                       : Marks(node.operands.size(), true);
    for (size_t operand = 0; operand < read.size(); ++operand) {
      if (read[operand] && Passes(graph, node, operand)) useful[node.operands[operand].node] = true;
    }
  }
  return useful;
}

}  // namespace

Flow::Flow(const Graph& graph, const std::vector<bool>& wanted, const std::vector<bool>& seeded)
    : graph_(graph), active_(FindActive(graph, wanted)), useful_(FindUseful(graph, seeded)) {}

bool Flow::into(const Node& node, size_t operand) const {
  return active_[node.operands[operand].node] && Passes(graph_, node, operand);
}

Flow::Ports Flow::InLoop(NodeId id) const {
  Ports both = ActiveInLoop(graph_.nodes[id], active_);
  // What is carried has one gradient, for its input and its output.
  std::copy_n(both.inputs.begin(), graph_.nodes[id].as<Loop>()->carried, both.outputs.begin());
  const Ports useful = UsefulInLoop(graph_, id, useful_);
  std::ranges::transform(both.inputs, useful.inputs, both.inputs.begin(), std::logical_and());
  std::ranges::transform(both.outputs, useful.outputs, both.outputs.begin(), std::logical_and());
  return both;
}

}  // namespace rondo::graph

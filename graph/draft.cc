#include "graph/draft.h"

#include <utility>

#include "graph/passes.h"

namespace rondo::graph {
namespace {

Port PortOf(const Draft& draft, size_t tensor) {
  const Graph& graph = draft.graph;
  if (tensor < graph.inputs.size()) return graph.inputs[tensor];
  const size_t output = tensor - graph.inputs.size();
  const Schedule::Tensor& own = draft.schedule.tensors[tensor];
  return output < graph.outputs.size() ? graph.outputs[output] : PortFor(own.type, own.size);
}

}  // namespace

Draft::Draft(Graph whole) : graph(std::move(whole)) {
  for (const auto* ports : {&graph.inputs, &graph.outputs}) {
    for (const Port& port : *ports) AddTensor(TypeOf(port.type), Elements(port.shape));
  }
  for (int32_t output = 0; output < std::ssize(graph.results); ++output)
    writes[OutputTensor(output)] = graph.results[output];
}

int32_t Draft::AddTensor(Type type, int64_t size, bool carried) {
  schedule.tensors.push_back({type, size, carried});
  return static_cast<int32_t>(schedule.tensors.size() - 1);
}

int32_t Draft::Write(const View& view) {
  const int32_t tensor = AddTensor(graph.nodes[view.node].type, view.size());
  writes[tensor] = view;
  return tensor;
}

View Draft::Read(int32_t tensor, std::vector<Node>& nodes) const {
  Replace(nodes.emplace_back(), tensor);
  return {static_cast<NodeId>(nodes.size() - 1), 0, {Layout(nodes.back().size, 1)}};
}

void Draft::Replace(Node& node, int32_t tensor) const {
  const Schedule::Tensor& own = schedule.tensors[tensor];
  node = {Input{tensor}, own.type, own.size, {}, std::move(node.origin)};
}

Schedule::Stage Draft::Gathered(std::vector<Node> nodes,
                                const std::map<int32_t, View>& wanted) const {
  Schedule::Stage stage;
  Graph own{std::move(nodes)};
  for (const auto& [tensor, view] : wanted) {
    stage.writes.push_back(tensor);
    own.outputs.push_back(PortOf(*this, tensor));
    own.results.push_back(view);
  }
  Prune(own);
  for (Node& node : own.nodes) {
    auto* input = std::get_if<Input>(&node.kind);
    if (input == nullptr) continue;
    stage.reads.push_back(input->port);
    own.inputs.push_back(PortOf(*this, input->port));
    input->port = static_cast<int32_t>(own.inputs.size() - 1);
  }
  stage.work = FuseProducts(std::move(own));
  return stage;
}

int64_t SizeOfY(const Node& layer) {
  return layer.operands[0].axes[0].size() * layer.operands[1].size();
}

Schedule::Layer LayerOf(const Node& layer) {
  const Shape x = layer.operands[0].shape();
  return {*layer.as<Recurrence>(), x[0], x[1]};
}

}  // namespace rondo::graph

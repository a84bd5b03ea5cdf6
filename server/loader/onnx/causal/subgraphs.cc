#include "server/loader/onnx/causal/subgraphs.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <string_view>
#include <utility>

#include "server/loader/onnx/file.h"

namespace rondo::onnx::causal {
namespace {

void ForEachCapture(Graph& graph, const std::function<void(std::string&)>& visit) {
  std::set<std::string> own = {""};
  for (const Value& input : graph.input()) own.insert(input.name());
  for (const Tensor& tensor : graph.initializer()) own.insert(tensor.name());
  for (const Node& node : graph.node()) own.insert(node.output().begin(), node.output().end());
  const auto use = [&](std::string& name) {
    if (!own.contains(name)) visit(name);
  };
  for (Node& node : *graph.mutable_node()) {
    std::ranges::for_each(*node.mutable_input(), use);
    causal::ForEachCapture(node, use);
  }
  for (Value& output : *graph.mutable_output()) use(*output.mutable_name());
}

void Bind(Nodes& nodes, const Node& call) {
  for (Node& node : nodes) {
    for (Attribute& attribute : std::exchange(*node.mutable_attribute(), {})) {
      if (attribute.has_g()) Bind(*attribute.mutable_g()->mutable_node(), call);
      const std::string& reference = attribute.ref_attr_name();
      const Attribute* value = reference.empty() ? &attribute : FindAttribute(call, reference);
      if (value != nullptr) (*node.add_attribute() = *value).set_name(attribute.name());
    }
  }
}

}  // namespace

bool HasSubgraphs(const Node& node) {
  return std::ranges::any_of(node.attribute(), &Attribute::has_g);
}

void ForEachCapture(Node& node, const std::function<void(std::string&)>& visit) {
  for (Attribute& attribute : *node.mutable_attribute()) {
    if (attribute.has_g()) ForEachCapture(*attribute.mutable_g(), visit);
  }
}

std::vector<std::string> CapturesOf(const Node& node) {
  std::vector<std::string> names;
  if (!HasSubgraphs(node)) return names;
  Node copy = node;
  ForEachCapture(copy, [&](const std::string& name) { names.push_back(name); });
  return names;
}

std::vector<const Node*> InOrder(const Nodes& nodes, std::span<const std::string> needed) {
  std::map<std::string_view, int> makers;
  for (int index = 0; index < nodes.size(); ++index) {
    for (const std::string& name : nodes[index].output()) makers[name] = index;
  }
  makers.erase("");
  std::vector<const Node*> order;
  std::vector<bool> seen(nodes.size());
  std::vector<std::pair<int, bool>> pending;  // And whether its operands have been visited.
  const auto visit = [&](const auto& names) {
    for (const std::string& name : names | std::views::reverse) {
      if (makers.contains(name)) pending.emplace_back(makers[name], false);
    }
  };
  for (visit(needed); !pending.empty();) {
    const auto [index, ready] = pending.back();
    pending.pop_back();
    if (ready) order.push_back(&nodes[index]);
    if (seen[index]) continue;
    seen[index] = true;
    pending.emplace_back(index, true);
    visit(CapturesOf(nodes[index]));
    visit(nodes[index].input());
  }
  return order;
}

Nodes BodyOf(const Function& function, const Node& call) {
  Node complete = call;  // The first of a name counts.
  complete.mutable_attribute()->MergeFrom(function.attribute_proto());
  Nodes body = function.node();
  Bind(body, complete);
  return body;
}

}  // namespace rondo::onnx::causal

// Gives a graph an axis for several calls, as the outermost one of each value that differs.
#include <algorithm>
#include <array>
#include <utility>

#include "graph/passes.h"

namespace rondo::graph {
namespace {

Layout Within(const Layout& outer, const Layout& inner) {
  return Layout::Merge(std::array{outer, inner});
}

class Batcher {
 public:
  Batcher(const Graph& graph, int64_t rows, const std::vector<bool>& shared)
      : old_(graph), rows_(rows), shared_inputs_(shared) {}

  Graph Run() && {
    new_.inputs = old_.inputs;
    new_.outputs = old_.outputs;
    for (size_t port = 0; port < new_.inputs.size(); ++port) {
      Shape& shape = new_.inputs[port].shape;
      if (!shared_inputs_[port]) shape.insert(shape.begin(), rows_);
    }
    for (Port& port : new_.outputs) port.shape.insert(port.shape.begin(), rows_);
    for (const Node& node : old_.nodes) {
      shared_.push_back(IsShared(node));
      renamed_.push_back(shared_.back() ? AddShared(node) : AddBatched(node));
    }
    for (const View& result : old_.results) {
      View& view = new_.results.emplace_back(Renamed(result));
      view.axes.insert(view.axes.begin(), RowsOf(result));
    }
    return std::move(new_);
  }

 private:
  bool IsShared(const Node& node) const {
    if (const auto* input = node.as<Input>()) return shared_inputs_[input->port];
    return std::ranges::all_of(node.operands, [&](const View& at) { return shared_[at.node]; });
  }

  Layout RowsOf(const View& view) const {
    return {rows_, shared_[view.node] ? 0 : old_.nodes[view.node].size};
  }

  View Renamed(View view) const {
    view.node = renamed_[view.node];
    return view;
  }

  // With the rows as the outer part of that axis.
  View WithRows(const View& view, size_t axis) const {
    View wide = Renamed(view);
    wide.axes[axis] = Within(RowsOf(view), view.axes[axis]);
    return wide;
  }

  NodeId Append(Node node) {
    new_.nodes.push_back(std::move(node));
    return static_cast<NodeId>(new_.nodes.size() - 1);
  }

  NodeId Copy(const View& view, const std::string& origin) {
    return Append({Map(),
                   new_.nodes[view.node].type,
                   view.size(),
                   {{view.node, view.offset, {view.flat()}}},
                   origin});
  }

  NodeId AddShared(Node node) {
    for (View& operand : node.operands) operand = Renamed(operand);
    return Append(std::move(node));
  }

  NodeId AddBatched(Node node) {
    const int64_t size = std::exchange(node.size, rows_ * node.size);
    if (node.as<Loop>()) return AddLoop(std::move(node));
    if (node.as<ResultOf>()) return AddResult(std::move(node), size);
    for (size_t index = 0; index < node.operands.size(); ++index) {
      const bool second = node.as<Product>() || (node.as<Gather>() && index == 0);
      node.operands[index] = WithRows(node.operands[index], second ? 1 : 0);
    }
    if (auto* product = std::get_if<Product>(&node.kind)) product->places *= rows_;
    if (auto* join = std::get_if<Join>(&node.kind)) {
      for (Join::Part& part : join->parts) part.layout = Within({rows_, size}, part.layout);
    }
    return Append(std::move(node));
  }

  NodeId AddLoop(Node node) {
    auto& loop = std::get<Loop>(node.kind);
    std::vector<bool> shared;
    for (View& operand : node.operands) {
      const bool carried = std::ssize(shared) < loop.carried;
      shared.push_back(!carried && shared_[operand.node]);
      operand = shared.back() ? Renamed(operand) : WithRows(operand, carried ? 0 : 1);
      if (carried || operand.axes[1].contiguous()) continue;
      const bool moves = !operand.axes[0].broadcast();
      if (!moves) operand.axes[0] = Layout();
      const int64_t size = operand.axes[1].size();
      operand = {
          Copy(operand, node.origin), 0, {Layout(loop.count, moves ? size : 0), Layout(size, 1)}};
    }
    loop.body = std::make_shared<Graph>(Batched(*loop.body, rows_, shared));
    return Append(std::move(node));
  }

  // A loop stacks its passes outside the rows.
  NodeId AddResult(Node node, int64_t size) {
    const Loop& loop = *old_.nodes[node.operands[0].node].as<Loop>();
    const bool stacked = node.as<ResultOf>()->output >= loop.carried;
    const std::string origin = node.origin;
    const NodeId result = AddShared(std::move(node));
    if (!stacked) return result;
    const int64_t each = size / loop.count;
    return Copy(
        {result, 0, {Layout(rows_, each), Layout(loop.count, rows_ * each), Layout(each, 1)}},
        origin);
  }

  const Graph& old_;
  int64_t rows_;
  const std::vector<bool>& shared_inputs_;
  Graph new_;
  std::vector<bool> shared_;  // By node.
  std::vector<NodeId> renamed_;
};

}  // namespace

Graph Batched(const Graph& graph, int64_t rows, const std::vector<bool>& shared) {
  return Batcher(graph, rows, shared).Run();
}

}  // namespace rondo::graph

#include "graph/gradients/tasks.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>
#include <utility>

#include "graph/passes.h"

namespace rondo::graph {
namespace {

bool IsTask(const Node& node) {
  if (const auto* loop = node.as<Loop>()) return std::ranges::any_of(loop->body->nodes, IsTask);
  return node.has_results() || node.as<MatrixProduct>() || node.as<Scatter>();
}

// It is computed where it is first read.
bool IsLazy(const Node& node) { return node.as<Map>() || node.as<Join>() || node.as<Gather>(); }

// The same graph, in which tasks and outputs read tensors in the form that they need.
Graph WithCopies(const Graph& old) {
  Graph graph{{}, old.inputs, old.outputs};
  std::vector<NodeId> renamed;
  const auto copy = [&](View& view) {
    const Node& source = graph.nodes[view.node];
    Node node{
        Map(), source.type, view.size(), {{view.node, view.offset, {view.flat()}}}, source.origin};
    view = {static_cast<NodeId>(graph.nodes.size()), 0, RowMajor(view.shape())};
    graph.nodes.push_back(std::move(node));
  };
  for (Node node : old.nodes) {
    const bool task = IsTask(node);
    const auto* loop = node.as<Loop>();
    for (auto [index, view] : std::views::enumerate(node.operands)) {
      view.node = renamed[view.node];
      if (!task) continue;
      const bool strided = node.as<MatrixProduct>() || (loop && index >= loop->carried);
      if (!strided && !view.flat().contiguous()) copy(view);
      if (const Node& source = graph.nodes[view.node]; source.as<Constant>()) {
        View whole{view.node, 0, {Layout(source.size, 1)}};
        copy(whole);
        view.node = whole.node;
      }
    }
    renamed.push_back(static_cast<NodeId>(graph.nodes.size()));
    graph.nodes.push_back(std::move(node));
  }
  for (View view : old.results) {
    view.node = renamed[view.node];
    const Node& source = graph.nodes[view.node];
    if (source.as<Constant>() || !view.Shows(source.size)) copy(view);
    graph.results.push_back(std::move(view));
  }
  return graph;
}

class TaskCutter {
 public:
  explicit TaskCutter(Graph graph)
      : graph_(std::move(graph)), results_(FindResults(graph_)), places_(graph_.nodes.size()) {}

  Tasks Cut(size_t first_outputs) && {
    for (const Port& port : graph_.inputs)
      tasks_.tensors.push_back({TypeOf(port.type), Elements(port.shape)});
    Place(std::span(graph_.results).first(first_outputs));
    const size_t first_part = members_.size() - 1;
    Place(graph_.results);
    FindTensors();
    for (size_t place = 0; place < members_.size(); ++place) {
      if (place == first_part) tasks_.first_part = tasks_.tasks.size();
      std::ranges::sort(members_[place]);
      if (members_[place].empty()) continue;
      const NodeId first = members_[place][0];
      tasks_.tasks.push_back(IsTask(graph_.nodes[first]) ? LargeTask(first) : SmallTask(place));
    }
    for (const View& result : graph_.results) tasks_.outputs.push_back(tensors_.at(result.node));
    FindFrees();
    return std::move(tasks_);
  }

 private:
  // Gives a task to each node that those outputs need.
  void Place(std::span<const View> outputs) {
    std::vector<bool> needed(graph_.nodes.size());
    for (const View& output : outputs) needed[output.node] = true;
    for (size_t id = needed.size(); id-- > 0;) {
      if (!needed[id]) continue;
      for (const View& operand : graph_.nodes[id].operands) needed[operand.node] = true;
    }
    for (NodeId id = 0; id < std::ssize(needed); ++id) {
      const Node& node = graph_.nodes[id];
      if (!needed[id] || places_[id] || IsLazy(node) || node.operands.empty()) continue;
      for (const View& operand : node.operands) Pull(operand.node);
      const bool task = IsTask(node);
      if (task) members_.emplace_back();
      Assign(id);
      for (const NodeId result : results_[id] | std::views::values) Assign(result);
      if (task) members_.emplace_back();
    }
    for (const View& output : outputs) Pull(output.node);
    members_.emplace_back();
  }

  void Assign(NodeId id) {
    places_[id] = members_.size() - 1;
    members_.back().push_back(id);
  }

  void Pull(NodeId root) {
    for (std::vector pending = {root}; !pending.empty();) {
      const NodeId id = pending.back();
      pending.pop_back();
      if (places_[id] || graph_.nodes[id].operands.empty()) continue;
      Assign(id);
      for (const View& operand : graph_.nodes[id].operands) pending.push_back(operand.node);
    }
  }

  void FindTensors() {
    const auto add = [&](NodeId id) {
      const Node& node = graph_.nodes[id];
      if (node.as<Constant>() || tensors_.contains(id)) return;
      const auto* input = node.as<Input>();
      tensors_[id] = input ? input->port : static_cast<NodeId>(tasks_.tensors.size());
      if (input == nullptr) tasks_.tensors.push_back({node.type, node.size});
    };
    for (const auto [node, place] : std::views::zip(graph_.nodes, places_)) {
      for (const View& operand : node.operands) {
        if (place && places_[operand.node] != place) add(operand.node);
      }
    }
    for (const View& result : graph_.results) add(result.node);
  }

  Tasks::Task LargeTask(NodeId id) {
    const Node& node = graph_.nodes[id];
    Tasks::Task task{.reads = node.operands};
    for (View& view : task.reads) view.node = tensors_.at(view.node);
    std::visit(
        [&]<typename Kind>(const Kind& kind) {
          if constexpr (std::same_as<Kind, Loop>) {
            task.work = Tasks::Repeated{kind.count, kind.carried,
                                        std::make_shared<Tasks>(CutIntoTasks(*kind.body, 0))};
          } else if constexpr (std::assignable_from<decltype(task.work)&, Kind>) {
            task.work = kind;
          }
        },
        node.kind);
    if (!node.has_results()) task.writes[0] = tensors_.at(id);
    for (const auto& [index, result] : results_[id]) {
      if (tensors_.contains(result)) task.writes[index] = tensors_[result];
    }
    return task;
  }

  Tasks::Task SmallTask(size_t place) {
    Tasks::Task task;
    Graph graph;
    std::map<NodeId, NodeId> renamed;
    const auto append = [&](NodeId id, Node node) {
      renamed[id] = static_cast<NodeId>(graph.nodes.size());
      graph.nodes.push_back(std::move(node));
    };
    const auto read = [&](NodeId id) {
      const Node& source = graph_.nodes[id];
      if (source.as<Constant>()) return append(id, source);
      append(id, {Input{static_cast<int32_t>(graph.inputs.size())}, source.type, source.size});
      graph.inputs.push_back(PortFor(source.type, source.size));
      task.reads.push_back({tensors_.at(id), 0, {Layout(source.size, 1)}});
    };
    for (const NodeId id : members_[place]) {
      Node node = graph_.nodes[id];
      for (View& operand : node.operands) {
        if (!renamed.contains(operand.node)) read(operand.node);
        operand.node = renamed[operand.node];
      }
      if (tensors_.contains(id)) {
        task.writes[static_cast<int32_t>(graph.outputs.size())] = tensors_[id];
        graph.outputs.push_back(PortFor(node.type, node.size));
        graph.results.push_back(
            {static_cast<NodeId>(graph.nodes.size()), 0, {Layout(node.size, 1)}});
      }
      append(id, std::move(node));
    }
    task.work = FuseProducts(std::move(graph));
    return task;
  }

  void FindFrees() {
    std::set<NodeId> read_later(tasks_.outputs.begin(), tasks_.outputs.end());
    for (Tasks::Task& task : tasks_.tasks | std::views::reverse) {
      for (const View& view : task.reads) {
        if (read_later.insert(view.node).second) task.frees.push_back(view.node);
      }
    }
  }

  Graph graph_;
  std::map<NodeId, std::map<int32_t, NodeId>> results_;
  std::vector<std::optional<size_t>> places_;    // Each node's task.
  std::vector<std::vector<NodeId>> members_{1};  // Each task's nodes.
  std::map<NodeId, NodeId> tensors_;             // Of the nodes that leave their task.
  Tasks tasks_;
};

}  // namespace

Tasks CutIntoTasks(const Graph& graph, size_t first_outputs) {
  return TaskCutter(WithCopies(graph)).Cut(first_outputs);
}

}  // namespace rondo::graph

#include "graph/schedule.h"

#include <algorithm>
#include <map>
#include <utility>

#include "graph/passes.h"

namespace rondo::graph {
namespace {

using Stage = Schedule::Stage;

// A shorter or narrower recurrence does as well among the steps around it.
bool DeservesKernel(const Node& node) {
  return node.operands[0].axes[0].size() >= 8 && node.as<Recurrence>()->spec.hidden_size >= 64;
}

void MakeInput(int32_t port, int64_t size, Node& node) {
  node.kind = Input{port};
  node.size = size;
  node.operands.clear();
}

// Takes nodes out of a graph, as stages of their own, and then cuts what is left around them. While
// it works, an input's `port` is the number of a tensor.
class Cutter {
 public:
  explicit Cutter(Graph graph) : graph_(std::move(graph)) {
    for (const auto* ports : {&graph_.inputs, &graph_.outputs}) {
      for (const Port& port : *ports) AddTensor(TypeOf(port.type), Elements(port.shape));
    }
    for (size_t index = 0; index < graph_.results.size(); ++index) {
      writes_[OutputTensor(static_cast<int32_t>(index))] = graph_.results[index];
    }
  }

  // Takes every state out of the graph, or returns false.
  bool CarryStates() {
    uses_ = CountUses(graph_);
    for (const State& state : graph_.states) {
      if (!CarryByLayers(state) && !CarryByDelay(state)) return false;
      writes_.erase(OutputTensor(state.output));
    }
    for (const auto& [id, states] : carried_) {
      const Node& node = graph_.nodes[id];
      if (states.size() + 1 != node.operands.size() || !ReadOnlyY(id)) return false;
      Stage stage{LayerOf(node), {Write(node.operands[0])}, {AddTensor(node.type, SizeOfY(node))}};
      for (const auto& [operand, tensor] : states) stage.reads.push_back(tensor);
      MakeInput(stage.writes[0], SizeOfY(node), graph_.nodes[id]);
      taken_.push_back(std::move(stage));
    }
    schedule_.opening = Gathered(opening_, opening_writes_);
    schedule_.closing = Gathered(closing_, closing_writes_);
    return true;
  }

  // Absent where the stages would form a cycle.
  std::optional<Schedule> Cut() && {
    TakeLayers();
    if (!FindLevels()) return std::nullopt;
    std::map<int32_t, std::map<int32_t, View>> writes;  // By level, and then by tensor.
    for (const auto& [tensor, view] : writes_) writes[levels_[view.node]][tensor] = view;
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      for (const View& operand : graph_.nodes[id].operands) {
        const Node& source = graph_.nodes[operand.node];
        if (levels_[operand.node] == levels_[id] || source.operands.empty()) continue;
        if (passed_.contains(operand.node)) continue;
        const int32_t tensor = passed_[operand.node] = AddTensor(source.type, source.size);
        writes[levels_[operand.node]][tensor] = {operand.node, 0, {Layout(source.size, 1)}};
      }
    }
    for (int32_t level = 0; level <= std::ssize(taken_); ++level) {
      if (writes.contains(level)) schedule_.stages.push_back(Segment(level, writes[level]));
      for (const Stage& stage : taken_) {
        if (LevelOf(stage) == level) schedule_.stages.push_back(stage);
      }
    }
    return std::move(schedule_);
  }

 private:
  int32_t OutputTensor(int32_t output) const {
    return static_cast<int32_t>(graph_.inputs.size()) + output;
  }

  int32_t AddTensor(Type type, int64_t size, bool carried = false) {
    schedule_.tensors.push_back({type, size, carried});
    return static_cast<int32_t>(schedule_.tensors.size() - 1);
  }

  // A tensor that the graph is to write.
  int32_t Write(const View& view) {
    const int32_t tensor = AddTensor(graph_.nodes[view.node].type, view.size());
    writes_[tensor] = view;
    return tensor;
  }

  static int64_t SizeOfY(const Node& layer) {
    return layer.operands[0].axes[0].size() * layer.operands[1].size();
  }

  static Schedule::Layer LayerOf(const Node& node) {
    const Shape x = node.operands[0].shape();
    return {*node.as<Recurrence>(), x[0], x[1]};
  }

  // The whole of a tensor, in a graph of nodes whose ports are tensors.
  View Read(int32_t tensor, std::vector<Node>& nodes) const {
    const Schedule::Tensor& own = schedule_.tensors[tensor];
    MakeInput(tensor, own.size, nodes.emplace_back());
    nodes.back().type = own.type;
    return {static_cast<NodeId>(nodes.size() - 1), 0, {Layout(own.size, 1)}};
  }

  // Where each element of a result comes from.
  std::vector<std::pair<NodeId, int64_t>> SourcesOf(const View& result) const {
    const Node& node = graph_.nodes[result.node];
    std::vector<std::pair<NodeId, int64_t>> all(node.size), shown;
    for (int64_t at = 0; at < node.size; ++at) all[at] = {result.node, at};
    for (size_t part = 0; node.as<Join>() && part < node.operands.size(); ++part) {
      const Join::Part& place = node.as<Join>()->parts[part];
      const std::vector<int64_t> from = node.operands[part].Offsets(), to = place.layout.Offsets();
      for (size_t at = 0; at < to.size(); ++at) {
        all[place.offset + to[at]] = {node.operands[part].node, from[at]};
      }
    }
    for (const int64_t offset : result.Offsets()) shown.push_back(all[offset]);
    return shown;
  }

  bool IsInput(NodeId id, int32_t port) const {
    const auto* input = graph_.nodes[id].as<Input>();
    return input != nullptr && input->port == port;
  }

  // Whether the state is nothing but first states of recurrences, each of which gives its own
  // last one back in the same place.
  bool CarryByLayers(const State& state) {
    std::vector<std::pair<NodeId, size_t>> readers;
    const auto next = SourcesOf(graph_.results[state.output]);
    int64_t covered = 0;
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      const Node& node = graph_.nodes[id];
      const auto* layer = node.as<Recurrence>();
      for (size_t operand = 1; layer && operand < node.operands.size(); ++operand) {
        const View& first = node.operands[operand];
        if (!IsInput(first.node, state.input) || layer->weights->size() > 1) continue;
        int64_t last = SizeOfY(node) + static_cast<int64_t>(operand - 1) * first.size();
        for (const int64_t offset : first.Offsets()) {
          if (next[offset] != std::pair(id, last++)) return false;
        }
        covered += first.size();
        readers.emplace_back(id, operand);
      }
    }
    if (readers.empty() || covered != std::ssize(next)) return false;
    const auto [some, its] = readers[0];
    if (uses_[graph_.nodes[some].operands[its].node] != std::ssize(readers)) return false;
    Node join{Join(), Type::kFloat, covered};
    for (const auto& [id, operand] : readers) {
      const View& first = graph_.nodes[id].operands[operand];
      const int32_t tensor = carried_[id][operand] = AddTensor(Type::kFloat, first.size(), true);
      opening_writes_[tensor] = {Read(state.input, opening_).node, first.offset, first.axes};
      join.operands.push_back(Read(tensor, closing_));
      std::get<Join>(join.kind).parts.push_back({first.offset, first.flat()});
    }
    closing_writes_[OutputTensor(state.output)] = {
        static_cast<NodeId>(closing_.size()), 0, {Layout(covered, 1)}};
    closing_.push_back(std::move(join));
    return true;
  }

  // Whether that leaves no cycle shows only once the levels are known.
  bool CarryByDelay(const State& state) {
    const Schedule::Tensor own = schedule_.tensors[state.input];
    const int32_t carried = AddTensor(own.type, own.size, true);
    const int32_t before = AddTensor(own.type, own.size);
    opening_writes_[carried] = Read(state.input, opening_);
    closing_writes_[OutputTensor(state.output)] = Read(carried, closing_);
    taken_.push_back({Schedule::Delay(), {Write(graph_.results[state.output]), carried}, {before}});
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (IsInput(id, state.input)) graph_.nodes[id].kind = Input{before};
    }
    return own.size > 0;
  }

  // Whether what is still needed reads only the y of a recurrence. Its last h is the end of y.
  bool ReadOnlyY(NodeId layer) {
    const int64_t y = SizeOfY(graph_.nodes[layer]), h = graph_.nodes[layer].operands[1].size();
    std::vector<bool> needed(graph_.nodes.size());
    const auto within = [&](View& view) {
      needed[view.node] = true;
      if (view.node != layer) return true;
      auto [least, most] = view.Bounds();
      if (least < y || most >= y + h) return most < y;
      view.offset -= h;
      return true;
    };
    bool sound = true;
    for (auto& [tensor, view] : writes_) sound &= within(view);
    for (const auto& [id, states] : carried_) needed[id] = true;
    for (size_t id = graph_.nodes.size(); id-- > 0;) {
      if (!needed[id]) continue;
      for (View& operand : graph_.nodes[id].operands) sound &= within(operand);
    }
    return sound;
  }

  // Each recurrence becomes a join of the tensors that its stage writes.
  void TakeLayers() {
    std::vector<Node> nodes;
    std::vector<NodeId> renamed;
    std::map<int32_t, View> writes;
    for (Node& node : graph_.nodes) {
      for (View& operand : node.operands) operand.node = renamed[operand.node];
      if (node.as<Recurrence>()) {
        Stage stage{LayerOf(node)};
        Node join{Join(), node.type, 0, {}, node.origin};
        for (const View& operand : node.operands) {
          const int64_t size = stage.reads.empty() ? SizeOfY(node) : operand.size();
          stage.reads.push_back(AddTensor(node.type, operand.size()));
          stage.writes.push_back(AddTensor(node.type, size));
          writes[stage.reads.back()] = operand;
          join.operands.push_back(Read(stage.writes.back(), nodes));
          std::get<Join>(join.kind).parts.push_back({join.size, Layout(size, 1)});
          join.size += size;
        }
        taken_.push_back(std::move(stage));
        node = std::move(join);
      }
      renamed.push_back(static_cast<NodeId>(nodes.size()));
      nodes.push_back(std::move(node));
    }
    for (auto& [tensor, view] : writes_) view.node = renamed[view.node];
    writes_.merge(writes);
    graph_.nodes = std::move(nodes);
    graph_.results.clear();
    for (const auto& [tensor, view] : writes_) graph_.results.push_back(view);
    graph_ = SimplifyLayouts(graph_);
    auto result = graph_.results.begin();
    for (auto& [tensor, view] : writes_) view = *result++;
  }

  int32_t LevelOf(const Stage& stage) const {
    int32_t level = 0;
    for (const int32_t tensor : stage.reads) {
      if (writes_.contains(tensor)) level = std::max(level, levels_[writes_.at(tensor).node]);
    }
    return level;
  }

  // A node's level is the most stages that were taken out and that it waits for in turn.
  bool FindLevels() {
    levels_.assign(graph_.nodes.size(), 0);
    for (size_t round = 0; round <= taken_.size(); ++round) {
      const std::vector<int32_t> before = levels_;
      std::map<int32_t, int32_t> ready;
      for (const Stage& stage : taken_) {
        for (const int32_t tensor : stage.writes) ready[tensor] = LevelOf(stage) + 1;
      }
      for (size_t id = 0; id < graph_.nodes.size(); ++id) {
        const Node& node = graph_.nodes[id];
        if (const auto* input = node.as<Input>()) levels_[id] = ready[input->port];
        for (const View& operand : node.operands) {
          levels_[id] = std::max(levels_[id], levels_[operand.node]);
        }
      }
      if (levels_ == before) return true;
    }
    return false;
  }

  Stage Segment(int32_t level, const std::map<int32_t, View>& writes) const {
    std::vector<Node> nodes = graph_.nodes;
    for (const auto& [id, tensor] : passed_) {
      if (levels_[id] < level) MakeInput(tensor, nodes[id].size, nodes[id]);
    }
    return Gathered(std::move(nodes), writes);
  }

  // The stage that writes those tensors, out of nodes whose ports are tensors.
  Stage Gathered(std::vector<Node> nodes, const std::map<int32_t, View>& writes) const {
    Stage stage;
    Graph graph{std::move(nodes)};
    for (const auto& [tensor, view] : writes) {
      stage.writes.push_back(tensor);
      graph.outputs.push_back(PortOf(tensor));
      graph.results.push_back(view);
    }
    Prune(graph);
    for (Node& node : graph.nodes) {
      auto* input = std::get_if<Input>(&node.kind);
      if (input == nullptr) continue;
      stage.reads.push_back(input->port);
      graph.inputs.push_back(PortOf(input->port));
      input->port = static_cast<int32_t>(graph.inputs.size() - 1);
    }
    stage.work = FuseProducts(std::move(graph));
    return stage;
  }

  Port PortOf(size_t tensor) const {
    if (tensor < graph_.inputs.size()) return graph_.inputs[tensor];
    const size_t output = tensor - graph_.inputs.size();
    return output < graph_.outputs.size()
               ? graph_.outputs[output]
               : PortFor(schedule_.tensors[tensor].type, schedule_.tensors[tensor].size);
  }

  Graph graph_;
  Schedule schedule_;
  std::map<int32_t, View> writes_;  // What the graph is to write to each tensor.
  std::vector<Stage> taken_;
  std::vector<int32_t> uses_, levels_;
  std::map<NodeId, int32_t> passed_;  // The tensors of values that a later level reads.
  // For each recurrence with carried states, the tensor of each, by operand.
  std::map<NodeId, std::map<size_t, int32_t>> carried_;
  std::vector<Node> opening_, closing_;
  std::map<int32_t, View> opening_writes_, closing_writes_;
};

}  // namespace

Result<Schedule> ScheduleStep(const Graph& graph) {
  RONDO_ASSIGN(Graph expanded, ExpandRecurrences(graph, DeservesKernel));
  std::optional<Schedule> schedule = Cutter(std::move(expanded)).Cut();
  if (!schedule) return Fail(Code::kInternal, "the stages of one step form a cycle");
  return *std::move(schedule);
}

Result<std::optional<Schedule>> ScheduleSteps(const Graph& graph) {
  if (graph.states.empty()) return std::nullopt;
  const Graph simple = SimplifyLayouts(graph);
  const auto keep = [&](const Node& node) {
    return DeservesKernel(node) || simple.nodes[node.operands[1].node].as<Input>() != nullptr;
  };
  RONDO_ASSIGN(const Graph expanded, ExpandRecurrences(simple, keep));
  Cutter cutter(SimplifyLayouts(expanded));
  if (!cutter.CarryStates()) return std::nullopt;
  return std::move(cutter).Cut();
}

}  // namespace rondo::graph

#include "graph/schedule.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "graph/draft.h"
#include "graph/passes.h"

namespace rondo::graph {
namespace {

using Stage = Schedule::Stage;

bool DeservesKernel(const Node& node, WideLayers wide) {
  return IsWide(*node.as<Recurrence>()) &&
         (wide == WideLayers::kAll || node.operands[0].axes[0].size() >= 8);
}

// A delay whose values nothing reads only has to carry the last.
void DropUnreadDelays(Schedule& schedule) {
  std::set<int32_t> read;
  for (const Stage& stage : schedule.stages) read.insert(stage.reads.begin(), stage.reads.end());
  for (Stage& stage : schedule.stages) {
    if (!std::holds_alternative<Schedule::Delay>(stage.work) || read.contains(stage.writes[0]))
      continue;
    schedule.tensors[stage.writes[0]].size = 0;
    stage.writes.clear();
  }
}

// Takes the recurrences out of a draft, and then cuts what is left around all that has been taken.
class Cutter {
 public:
  explicit Cutter(Draft draft) : draft_(std::move(draft)), graph_(draft_.graph) {}

  // Absent where the stages would form a cycle.
  std::optional<Schedule> Cut() && {
    TakeLayers();
    if (!FindLevels()) return std::nullopt;
    std::map<int32_t, std::map<int32_t, View>> writes;  // By level, and then by tensor.
    for (const auto& [tensor, view] : draft_.writes) writes[levels_[view.node]][tensor] = view;
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      for (const View& operand : graph_.nodes[id].operands) {
        const Node& source = graph_.nodes[operand.node];
        if (levels_[operand.node] == levels_[id] || source.operands.empty()) continue;
        if (passed_.contains(operand.node)) continue;
        const int32_t tensor = passed_[operand.node] = draft_.AddTensor(source.type, source.size);
        writes[levels_[operand.node]][tensor] = {operand.node, 0, {Layout(source.size, 1)}};
      }
    }
    Schedule& schedule = draft_.schedule;
    for (int32_t level = 0; level <= std::ssize(draft_.taken); ++level) {
      if (writes.contains(level)) schedule.stages.push_back(Segment(level, writes[level]));
      for (const Stage& stage : draft_.taken) {
        if (LevelOf(stage) == level) schedule.stages.push_back(stage);
      }
    }
    DropUnreadDelays(schedule);
    return std::move(schedule);
  }

 private:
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
          stage.reads.push_back(draft_.AddTensor(node.type, operand.size()));
          stage.writes.push_back(draft_.AddTensor(node.type, size));
          writes[stage.reads.back()] = operand;
          join.operands.push_back(draft_.Read(stage.writes.back(), nodes));
          std::get<Join>(join.kind).parts.push_back({join.size, Layout(size, 1)});
          join.size += size;
        }
        draft_.taken.push_back(std::move(stage));
        node = std::move(join);
      }
      renamed.push_back(static_cast<NodeId>(nodes.size()));
      nodes.push_back(std::move(node));
    }
    for (auto& [tensor, view] : draft_.writes) view.node = renamed[view.node];
    draft_.writes.merge(writes);
    graph_.nodes = std::move(nodes);
    graph_.results.clear();
    for (const auto& [tensor, view] : draft_.writes) graph_.results.push_back(view);
    graph_ = SimplifyLayouts(graph_);
    auto result = graph_.results.begin();
    for (auto& [tensor, view] : draft_.writes) view = *result++;
  }

  int32_t LevelOf(const Stage& stage) const {
    int32_t level = 0;
    for (const int32_t tensor : stage.reads) {
      const auto written = draft_.writes.find(tensor);
      level = std::max(
          level, written == draft_.writes.end() ? ready_[tensor] : levels_[written->second.node]);
    }
    return level;
  }

  // A node's level is the most stages that were taken out and that it waits for in turn.
  bool FindLevels() {
    levels_.assign(graph_.nodes.size(), 0);
    ready_.assign(draft_.schedule.tensors.size(), 0);
    for (size_t round = 0; round <= draft_.taken.size(); ++round) {
      const std::vector<int32_t> before = ready_;
      for (const Stage& stage : draft_.taken) {
        for (const int32_t tensor : stage.writes) ready_[tensor] = LevelOf(stage) + 1;
      }
      if (ready_ == before) return true;
      for (size_t id = 0; id < graph_.nodes.size(); ++id) {
        const Node& node = graph_.nodes[id];
        if (const auto* input = node.as<Input>()) levels_[id] = ready_[input->port];
        for (const View& operand : node.operands) {
          levels_[id] = std::max(levels_[id], levels_[operand.node]);
        }
      }
    }
    return false;
  }

  Stage Segment(int32_t level, const std::map<int32_t, View>& writes) const {
    std::vector<Node> nodes = graph_.nodes;
    for (const auto& [id, tensor] : passed_) {
      if (levels_[id] < level) draft_.Replace(nodes[id], tensor);
    }
    return draft_.Gathered(std::move(nodes), writes);
  }

  Draft draft_;
  Graph& graph_;
  std::vector<int32_t> levels_;       // By node.
  std::vector<int32_t> ready_;        // For each tensor, the first level that may read it.
  std::map<NodeId, int32_t> passed_;  // The tensors of values that a later level reads.
};

}  // namespace

Result<Schedule> ScheduleStep(const Graph& graph, WideLayers wide) {
  RONDO_ASSIGN(Graph expanded, ExpandRecurrences(graph, std::bind_back(DeservesKernel, wide)));
  std::optional<Schedule> schedule = Cutter(Draft(std::move(expanded))).Cut();
  if (!schedule) return Fail(Code::kInternal, "the stages of one step form a cycle");
  return *std::move(schedule);
}

Result<std::optional<Schedule>> ScheduleSteps(const Graph& graph, WideLayers wide) {
  if (graph.states.empty()) return std::nullopt;
  const Graph simple = SimplifyLayouts(graph);
  const auto keep = [&](const Node& node) {
    return DeservesKernel(node, wide) || simple.nodes[node.operands[1].node].as<Input>() != nullptr;
  };
  RONDO_ASSIGN(const Graph expanded, ExpandRecurrences(simple, keep));
  std::optional<Draft> draft = CarryStates(SimplifyLayouts(expanded));
  if (!draft) return std::nullopt;
  return Cutter(*std::move(draft)).Cut();
}

}  // namespace rondo::graph

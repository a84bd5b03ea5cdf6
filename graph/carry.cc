// Takes the states out of a graph: each piece goes to a layer, a scan or a delay.
#include <algorithm>
#include <ranges>
#include <utility>

#include "graph/cycles.h"
#include "graph/draft.h"
#include "graph/pieces.h"

namespace rondo::graph {
namespace {

using Stage = Schedule::Stage;

View Append(Node node, std::vector<Node>& nodes) {
  nodes.push_back(std::move(node));
  return {static_cast<NodeId>(nodes.size() - 1), 0, {Layout(nodes.back().size, 1)}};
}

class Carrier {
 public:
  explicit Carrier(const Graph& graph)
      : pieces_(CutStates(graph)), cut_(pieces_.graph), uses_(CountUses(cut_)), draft_(graph) {
    draft_.graph.nodes = cut_.nodes;
    for (int32_t output = 0; output < std::ssize(graph.outputs); ++output)
      draft_.writes[draft_.OutputTensor(output)] = cut_.results[output];
    for (const State& state : graph.states) draft_.writes.erase(draft_.OutputTensor(state.output));
  }

  std::optional<Draft> Run() && {
    std::vector<State> others;
    for (const State& state : cut_.states) {
      if (cut_.results[state.output].size() == 0) return std::nullopt;
      if (!CarryByLayers(state)) others.push_back(state);
    }
    for (const State& state : others) AddTensors(state);
    for (const Cycle& cycle : FindCycles(cut_, others)) {
      if (cycle.kind == Cycle::Kind::kScan) {
        CarryByScan(cycle);
        continue;
      }
      for (const State& state : cycle.states) AddDelay(state, TensorOf(cut_.results[state.output]));
    }
    if (!TakeLayers()) return std::nullopt;
    std::map<int32_t, View> last;
    for (auto& [tensor, join] : last_) last[tensor] = Append(std::move(join), closing_);
    draft_.schedule.opening = draft_.Gathered(opening_, first_);
    draft_.schedule.closing = draft_.Gathered(closing_, last);
    return std::move(draft_);
  }

 private:
  struct Tensors {
    int32_t carried = 0, before = 0;
  };

  bool IsInput(NodeId id, int32_t port) const {
    const auto* input = cut_.nodes[id].as<Input>();
    return input != nullptr && input->port == port;
  }

  // A carried tensor for those elements of a piece, which is filled first and read last.
  int32_t Carry(const State& state, const View& part) {
    const auto& [whole, place] = pieces_.by_input.at(state.input);
    const Schedule::Tensor all = draft_.schedule.tensors[whole.input];
    const int32_t tensor = draft_.AddTensor(all.type, part.size(), /*carried=*/true);
    const Layout flat = part.flat();
    const auto axes = place.layout.Select(part.offset, {&flat, 1});
    if (!axes) {
      fits_ = false;
      return tensor;
    }
    const int64_t offset = place.offset + place.layout.At(part.offset);
    first_[tensor] = {draft_.Read(whole.input, opening_).node, offset, *axes};
    Node& join = last_.try_emplace(draft_.OutputTensor(whole.output), Join(), all.type, all.size)
                     .first->second;
    join.operands.push_back(draft_.Read(tensor, closing_));
    std::get<Join>(join.kind).parts.push_back({offset, axes->front()});
    return tensor;
  }

  // Whether the state is nothing but first states of recurrences, each of which gives its own
  // last one back in the same place.
  bool CarryByLayers(const State& state) {
    std::vector<std::pair<NodeId, size_t>> readers;
    const auto next = SourcesOf(cut_, cut_.results[state.output]);
    int64_t covered = 0;
    for (NodeId id = 0; id < std::ssize(cut_.nodes); ++id) {
      const Node& node = cut_.nodes[id];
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
    if (uses_[cut_.nodes[some].operands[its].node] != std::ssize(readers)) return false;
    for (const auto& [id, operand] : readers)
      layers_[id][operand] = Carry(state, cut_.nodes[id].operands[operand]);
    return true;
  }

  // The graph then reads the state from a tensor that has it as it was before each step.
  void AddTensors(const State& state) {
    const View& next = cut_.results[state.output];
    const Tensors own =
        tensors_[state.input] = {Carry(state, {0, 0, {Layout(next.size(), 1)}}),
                                 draft_.AddTensor(cut_.nodes[next.node].type, next.size())};
    for (NodeId id = 0; id < std::ssize(cut_.nodes); ++id) {
      if (IsInput(id, state.input)) draft_.Replace(draft_.graph.nodes[id], own.before);
    }
  }

  int32_t TensorOf(const View& view) {
    const Node& node = draft_.graph.nodes[view.node];
    return node.as<Input>() && view.Shows(node.size) ? node.as<Input>()->port : draft_.Write(view);
  }

  void AddDelay(const State& state, int32_t next) {
    const Tensors& own = tensors_.at(state.input);
    draft_.taken.push_back({Schedule::Delay(), {next, own.carried}, {own.before}});
  }

  void CarryByScan(const Cycle& scan) {
    Excerpt cell = CellOf(cut_, scan);
    Stage stage{Schedule::Scan{std::move(cell.graph)}};
    for (const State& state : scan.states) stage.reads.push_back(tensors_.at(state.input).carried);
    for (const View& read : cell.reads) stage.reads.push_back(TensorOf(read));
    for (const State& state : scan.states) {
      const View& result = cut_.results[state.output];
      Node& node = draft_.graph.nodes[result.node];
      stage.writes.push_back(draft_.AddTensor(node.type, node.size));
      if (node.as<Map>() && result.Shows(node.size)) draft_.Replace(node, stage.writes.back());
      AddDelay(state, stage.writes.back());
    }
    draft_.taken.push_back(std::move(stage));
  }

  bool TakeLayers() {
    for (const auto& [id, states] : layers_) {
      Node& node = draft_.graph.nodes[id];
      if (states.size() + 1 != node.operands.size() || !ReadOnlyY(id)) return false;
      Stage stage{LayerOf(node),
                  {draft_.Write(node.operands[0])},
                  {draft_.AddTensor(node.type, SizeOfY(node))}};
      for (const int32_t tensor : states | std::views::values) stage.reads.push_back(tensor);
      draft_.Replace(node, stage.writes[0]);
      draft_.taken.push_back(std::move(stage));
    }
    return fits_;
  }

  // Whether what is still needed reads only the y of a recurrence. Its last h is the end of y.
  bool ReadOnlyY(NodeId layer) {
    std::vector<Node>& nodes = draft_.graph.nodes;
    const int64_t y = SizeOfY(nodes[layer]), h = nodes[layer].operands[1].size();
    std::vector<bool> needed(nodes.size());
    const auto within = [&](View& view) {
      needed[view.node] = true;
      if (view.node != layer) return true;
      auto [least, most] = view.Bounds();
      if (least < y || most >= y + h) return most < y;
      view.offset -= h;
      return true;
    };
    bool sound = true;
    for (auto& [tensor, view] : draft_.writes) sound &= within(view);
    for (const auto& [id, states] : layers_) needed[id] = true;
    for (size_t id = nodes.size(); id-- > 0;) {
      if (!needed[id]) continue;
      for (View& operand : nodes[id].operands) sound &= within(operand);
    }
    return sound;
  }

  Pieces pieces_;
  const Graph& cut_;  // Its nodes have the same numbers in the draft.
  std::vector<int32_t> uses_;
  Draft draft_;
  bool fits_ = true;  // Whether a layout says where each carried tensor lies in its state.
  // For each recurrence with carried states, the tensor of each, by operand.
  std::map<NodeId, std::map<size_t, int32_t>> layers_;
  std::map<int32_t, Tensors> tensors_;  // Of the other states, by input.
  std::vector<Node> opening_, closing_;
  std::map<int32_t, View> first_;  // By tensor.
  std::map<int32_t, Node> last_;
};

}  // namespace

std::optional<Draft> CarryStates(const Graph& graph) { return Carrier(graph).Run(); }

}  // namespace rondo::graph

#include "graph/cycles.h"

#include <algorithm>
#include <bitset>
#include <map>
#include <ranges>
#include <set>
#include <utility>

namespace rondo::graph {
namespace {

using StateSet = std::bitset<kMostStates>;

// For each node, the states that it needs.
std::vector<StateSet> FindNeeded(const Graph& graph, std::span<const State> states) {
  std::vector<StateSet> needed(graph.nodes.size());
  for (auto [node, own] : std::views::zip(graph.nodes, needed)) {
    const auto* input = node.as<Input>();
    for (size_t state = 0; input != nullptr && state < states.size(); ++state)
      own[state] = states[state].input == input->port;
    for (const View& operand : node.operands) own |= needed[operand.node];
  }
  return needed;
}

// For each node, the states whose next values need it.
std::vector<StateSet> FindFed(const Graph& graph, std::span<const State> states) {
  std::vector<StateSet> fed(graph.nodes.size());
  for (size_t state = 0; state < states.size(); ++state)
    fed[graph.results[states[state].output].node].set(state);
  for (size_t id = fed.size(); id-- > 0;) {
    for (const View& operand : graph.nodes[id].operands) fed[operand.node] |= fed[id];
  }
  return fed;
}

Cycle::Kind KindOf(const Graph& graph, const Cycle& cycle) {
  if (cycle.nodes.empty()) return Cycle::Kind::kDelay;
  const int64_t size = graph.nodes[cycle.nodes[0]].size;
  const auto keeps_elements_apart = [&](NodeId id) {
    const Node& node = graph.nodes[id];
    return node.size == size && size > 0 && (node.as<Map>() || node.as<Input>());
  };
  return std::ranges::all_of(cycle.nodes, keeps_elements_apart) ? Cycle::Kind::kScan
                                                                : Cycle::Kind::kOther;
}

// For each node, whether it is a map that follows from far fewer values of the step than it has.
std::vector<bool> FindSpread(const Graph& graph,
                             const std::function<bool(const Input&)>& is_fixed) {
  std::vector<bool> spread;
  std::vector<int64_t> needs;
  for (const Node& node : graph.nodes) {
    int64_t sum = 0;
    for (const View& operand : node.operands)
      sum += std::min(needs[operand.node], operand.flat().distinct());
    const auto* input = node.as<Input>();
    const bool fixed = node.as<Constant>() || (input && is_fixed && is_fixed(*input));
    spread.push_back(node.as<Map>() && 2 * sum < node.size);
    needs.push_back(spread.back() ? sum : fixed ? 0 : node.size);
  }
  return spread;
}

// The part of each other node that those read, unless it is a constant.
std::map<NodeId, View> FindReads(const Graph& graph, std::span<const NodeId> nodes) {
  std::map<NodeId, View> reads;
  for (const NodeId id : nodes) {
    for (const View& operand : graph.nodes[id].operands) {
      if (std::ranges::binary_search(nodes, operand.node)) continue;
      if (graph.nodes[operand.node].as<Constant>()) continue;
      auto [least, most] = operand.Bounds();
      if (const auto known = reads.find(operand.node); known != reads.end()) {
        least = std::min(least, known->second.offset);
        most = std::max(most, known->second.Bounds().second);
      }
      reads[operand.node] = {operand.node, least, {Layout(most - least + 1, 1)}};
    }
  }
  return reads;
}

}  // namespace

std::vector<Cycle> FindCycles(const Graph& graph, std::span<const State> states) {
  if (states.size() > kMostStates) return {{Cycle::Kind::kOther, {states.begin(), states.end()}}};
  const std::vector<StateSet> needed = FindNeeded(graph, states), fed = FindFed(graph, states);
  std::vector<StateSet> needs;  // Each state itself, and those that it needs over any steps.
  needs.reserve(states.size());
  for (const State& state : states)
    needs.push_back(StateSet(needed[graph.results[state.output].node]).set(needs.size()));
  for (size_t by = 0; by < needs.size(); ++by) {
    for (StateSet& own : needs) own |= own[by] ? needs[by] : StateSet();
  }
  std::multimap<size_t, Cycle> cycles;  // One that needs another needs more states than that.
  StateSet placed;
  for (size_t first = 0; first < states.size(); ++first) {
    if (placed[first]) continue;
    Cycle cycle;
    StateSet own;
    for (size_t other = first; other < states.size(); ++other) {
      if (needs[other] != needs[first]) continue;
      own.set(other);
      cycle.states.push_back(states[other]);
    }
    for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
      if ((needed[id] & own).any() && (fed[id] & own).any()) cycle.nodes.push_back(id);
    }
    cycle.kind = KindOf(graph, cycle);
    cycles.emplace(needs[first].count(), std::move(cycle));
    placed |= own;
  }
  return cycles | std::views::values | std::ranges::to<std::vector>();
}

Excerpt Extract(const Graph& graph, std::span<const NodeId> nodes, std::span<const View> results,
                std::span<const State> states) {
  Excerpt excerpt;
  Graph& own = excerpt.graph;
  std::map<NodeId, std::pair<NodeId, int64_t>> moved;  // To which node, and from which element on.
  const auto append = [&](NodeId id, int64_t first, Node node) {
    moved[id] = {static_cast<NodeId>(own.nodes.size()), first};
    own.nodes.push_back(std::move(node));
  };
  const auto renamed = [&](const View& view) -> View {
    if (!moved.contains(view.node)) append(view.node, 0, graph.nodes[view.node]);
    return {moved[view.node].first, view.offset - moved[view.node].second, view.axes};
  };
  for (const State& state : states) {
    const Port& port = graph.inputs[state.input];
    own.inputs.push_back(PortFor(TypeOf(port.type), Elements(port.shape)));
  }
  for (const auto& [id, read] : FindReads(graph, nodes)) {
    const Type type = graph.nodes[id].type;
    append(id, read.offset, {Input{static_cast<int32_t>(own.inputs.size())}, type, read.size()});
    own.inputs.push_back(PortFor(type, read.size()));
    excerpt.reads.push_back(read);
  }
  for (const NodeId id : nodes) {
    Node node = graph.nodes[id];
    for (View& operand : node.operands) operand = renamed(operand);
    if (auto* input = std::get_if<Input>(&node.kind)) {
      input->port = static_cast<int32_t>(std::ranges::find(states, input->port, &State::input) -
                                         states.begin());
    }
    append(id, 0, std::move(node));
  }
  for (const View& result : results) {
    own.outputs.push_back(PortFor(graph.nodes[result.node].type, result.size()));
    own.results.push_back(renamed(result));
  }
  return excerpt;
}

Excerpt CellOf(const Graph& graph, const Cycle& scan, std::span<const NodeId> kept,
               const std::function<bool(const Input&)>& is_fixed) {
  const std::vector<bool> spread = FindSpread(graph, is_fixed);
  std::set<NodeId> nodes(scan.nodes.begin(), scan.nodes.end());
  for (NodeId id = scan.nodes.back(); id >= 0; --id) {
    if (!nodes.contains(id)) continue;
    for (const View& operand : graph.nodes[id].operands) {
      if (spread[operand.node] && operand.Shows(graph.nodes[operand.node].size))
        nodes.insert(operand.node);
    }
  }
  std::vector<View> results;
  results.reserve(scan.states.size() + kept.size());
  for (const State& state : scan.states) results.push_back(graph.results[state.output]);
  for (const NodeId id : kept) results.push_back({id, 0, {Layout(graph.nodes[id].size, 1)}});
  Excerpt cell = Extract(graph, std::vector(nodes.begin(), nodes.end()), results, scan.states);
  for (int32_t state = 0; state < std::ssize(scan.states); ++state)
    cell.graph.states.push_back({state, state});
  return cell;
}

}  // namespace rondo::graph

#include "graph/pieces.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "graph/cycles.h"
#include "graph/passes.h"

namespace rondo::graph {
namespace {

constexpr int32_t kMostPieces = 64;  // Of one state.
constexpr int64_t kMostElements = 1 << 22;

struct Part {
  Join::Part place;
  View next;
};

bool IsInput(const Node& node, int32_t port) {
  return node.as<Input>() != nullptr && node.as<Input>()->port == port;
}

// Where an element of a state came from, and the steps for which it has since been moved within
// the state. Those that never leave the state have no node.
struct Origin {
  NodeId node = -1;
  int32_t steps = 0;
  int64_t offset = 0;
};

std::vector<Origin> FindOrigins(const Graph& graph, const State& state,
                                std::span<const std::pair<NodeId, int64_t>> sources) {
  std::vector<Origin> origins(sources.size());
  for (auto [origin, source] : std::views::zip(origins, sources)) {
    if (!IsInput(graph.nodes[source.first], state.input)) origin = {source.first, 0, source.second};
  }
  bool moved = true;
  for (int32_t steps = 0; moved && steps < kMostPieces; ++steps) {
    moved = false;
    for (auto [origin, source] : std::views::zip(origins, sources)) {
      if (origin.node >= 0) continue;
      const Origin earlier = origins[source.second];
      if (earlier.node < 0 || earlier.steps != steps) continue;
      origin = {earlier.node, steps + 1, earlier.offset};
      moved = true;
    }
  }
  return origins;
}

// One for each node and age, with its elements in that node's order. None where the state stays as
// it is.
std::vector<Part> PartsOf(const Graph& graph, const State& state, Cycle::Kind kind) {
  const View& result = graph.results[state.output];
  const Node& last = graph.nodes[result.node];
  const auto is_layer = [&](const View& at) { return graph.nodes[at.node].as<Recurrence>(); };
  const bool packs = last.as<Join>() && !std::ranges::all_of(last.operands, is_layer);
  const bool gains =
      kind == Cycle::Kind::kScan ? !result.Shows(last.size) : kind == Cycle::Kind::kOther && packs;
  if (!gains || last.size > kMostElements) return {};
  const std::vector<std::pair<NodeId, int64_t>> sources = SourcesOf(graph, result);
  const std::vector<Origin> origins = FindOrigins(graph, state, sources);
  std::map<std::pair<NodeId, int32_t>, std::vector<int64_t>> places;
  for (const auto [place, origin] : std::views::enumerate(origins))
    places[{origin.node, origin.steps}].push_back(place);
  if (std::ssize(places) > kMostPieces) return {};
  std::vector<Part> parts;
  for (std::vector<int64_t>& to : places | std::views::values) {
    std::ranges::stable_sort(to, {}, [&](int64_t at) { return origins[at].offset; });
    std::vector<int64_t> from(to.size());
    std::ranges::transform(to, from.begin(), [&](int64_t at) { return sources[at].second; });
    const std::optional<Layout> written = Layout::Fit(to), read = Layout::Fit(from);
    if (!written || !read) return {};
    parts.push_back({{to[0], *written}, {sources[to[0]].first, from[0], {*read}}});
  }
  return parts;
}

// Gives the parts their ports. Returns the state's input as a join, whose operands name ports in
// place of nodes.
Node AddPieces(const State& whole, std::span<const Part> parts, Pieces& pieces) {
  Graph& graph = pieces.graph;
  const Port& port = graph.inputs[whole.input];
  Node join{Join(), TypeOf(port.type), Elements(port.shape)};
  for (const Part& part : parts) {
    State own = whole;
    if (!join.operands.empty()) {
      own = graph.states.emplace_back(static_cast<int32_t>(graph.inputs.size()),
                                      static_cast<int32_t>(graph.outputs.size()));
      graph.inputs.emplace_back();
      graph.outputs.emplace_back();
      graph.results.emplace_back();
    }
    graph.inputs[own.input] = graph.outputs[own.output] = PortFor(join.type, part.next.size());
    graph.results[own.output] = part.next;
    pieces.by_input[own.input] = {whole, part.place};
    join.operands.push_back({own.input, 0, {Layout(part.next.size(), 1)}});
    std::get<Join>(join.kind).parts.push_back(part.place);
  }
  return join;
}

void ReplaceInputs(const std::map<int32_t, Node>& joins, Graph& graph) {
  std::vector<Node> nodes;
  std::vector<NodeId> renamed;
  for (Node& node : graph.nodes) {
    for (View& operand : node.operands) operand.node = renamed[operand.node];
    if (const auto* input = node.as<Input>(); input != nullptr && joins.contains(input->port)) {
      node = joins.at(input->port);
      for (View& piece : node.operands) {
        nodes.push_back({Input{piece.node}, node.type, piece.size()});
        piece.node = static_cast<NodeId>(nodes.size() - 1);
      }
    }
    renamed.push_back(static_cast<NodeId>(nodes.size()));
    nodes.push_back(std::move(node));
  }
  for (View& result : graph.results) result.node = renamed[result.node];
  graph.nodes = std::move(nodes);
}

}  // namespace

std::vector<std::pair<NodeId, int64_t>> SourcesOf(const Graph& graph, const View& view) {
  const Node& node = graph.nodes[view.node];
  std::vector<std::pair<NodeId, int64_t>> all(node.size), shown;
  for (int64_t at = 0; at < node.size; ++at) all[at] = {view.node, at};
  for (size_t part = 0; node.as<Join>() && part < node.operands.size(); ++part) {
    const Join::Part& place = node.as<Join>()->parts[part];
    const std::vector<int64_t> from = node.operands[part].Offsets(), to = place.layout.Offsets();
    for (size_t at = 0; at < to.size(); ++at) {
      all[place.offset + to[at]] = {node.operands[part].node, from[at]};
    }
  }
  shown.reserve(view.size());
  for (const int64_t offset : view.Offsets()) shown.push_back(all[offset]);
  return shown;
}

Pieces CutStates(const Graph& graph) {
  Pieces pieces{graph};
  std::map<int32_t, Node> joins;
  for (const Cycle& cycle : FindCycles(graph, graph.states)) {
    for (const State& state : cycle.states) {
      const int64_t size = graph.results[state.output].size();
      pieces.by_input[state.input] = {state, {0, Layout(size, 1)}};
      const std::vector<Part> parts = PartsOf(graph, state, cycle.kind);
      if (!parts.empty() && pieces.graph.states.size() + parts.size() <= kMostStates)
        joins[state.input] = AddPieces(state, parts, pieces);
    }
  }
  if (joins.empty()) return pieces;
  ReplaceInputs(joins, pieces.graph);
  pieces.graph = SimplifyLayouts(pieces.graph);
  return pieces;
}

}  // namespace rondo::graph

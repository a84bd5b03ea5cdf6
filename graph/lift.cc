// Takes all that lies in no cycle out of a loop whose cycles are scans.
#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <ranges>
#include <utility>

#include "graph/builder.h"
#include "graph/cycles.h"
#include "graph/passes.h"
#include "graph/pieces.h"

namespace rondo::graph {
namespace {

constexpr int64_t kLeastPasses = 8;
// So many passes repay reading a product's weights, if they fit in as many blocks and in that many
// elements.
constexpr int64_t kPassesForProducts = 32, kMostElements = 1 << 24;

View Whole(const Graph& graph, NodeId id) { return {id, 0, {Layout(graph.nodes[id].size, 1)}}; }

// Whether an operand [passes, size] is the same in every pass.
bool IsFixed(const View& rows) { return rows.axes[0].broadcast(); }

// A loop's body, ready to be lifted.
struct Lifting {
  Pieces pieces;
  std::vector<Cycle> cycles;
  int64_t passes = 0;  // That are lifted together.
};

// Gives a loop's results for some passes, node by node for all of those passes.
class Lifter {
 public:
  Lifter(Builder& builder, const Lifting& lifting, int64_t passes)
      : b_(builder), lifting_(lifting), body_(lifting.pieces.graph), passes_(passes) {}

  // As Builder::Repeat, for a body with so many outputs.
  std::vector<Value> Run(std::span<const Value> first, std::span<const Value> scanned,
                         size_t outputs) && {
    first_ = first;
    for (size_t index = 0; index < scanned.size(); ++index)
      SetInput(static_cast<int32_t>(first.size() + index), scanned[index]);
    for (const Cycle& cycle : lifting_.cycles)
      cycle.kind == Cycle::Kind::kScan ? AddScan(cycle) : AddDelay(cycle.states[0]);
    std::vector<Value> results;
    results.reserve(outputs);
    for (size_t index = 0; index < outputs; ++index) {
      results.push_back(index < first.size() ? LastOf(static_cast<int32_t>(index))
                                             : Rows(body_.results[index]));
    }
    return results;
  }

 private:
  void SetInput(int32_t port, const Value& rows) {
    inputs_[port] = rows;
    for (NodeId id = 0; id < std::ssize(body_.nodes); ++id) {
      const auto* input = body_.nodes[id].as<Input>();
      if (input != nullptr && input->port == port) known_[id] = rows;
    }
  }

  Value FirstOf(const State& state) {
    const auto& [whole, place] = lifting_.pieces.by_input.at(state.input);
    return b_.Select(first_[whole.input], {0, place.offset, {place.layout}});
  }

  Value LastOf(int32_t whole) {
    Join join;
    std::vector<Value> parts;
    for (const auto& [input, piece] : lifting_.pieces.by_input) {
      if (piece.whole.input != whole) continue;
      join.parts.push_back(piece.place);
      parts.push_back(b_.Reshape(last_.at(input), {piece.place.layout.size()}));
    }
    if (parts.size() == 1 && join.parts[0].layout.contiguous()) return parts[0];
    return b_.Add(std::move(join), parts[0].type, first_[whole].size(), parts);
  }

  // What a view shows in each pass: [passes, size].
  Value Rows(const View& view) {
    Compute(view.node);
    const Layout passes(passes_, body_.nodes[view.node].size);
    return b_.Select(known_.at(view.node), {0, view.offset, {passes, view.flat()}});
  }

  // A node, and those that it needs.
  void Compute(NodeId last) {
    if (known_.contains(last)) return;
    std::vector<NodeId> nodes;
    std::vector<bool> needed(last + 1);
    needed[last] = true;
    for (NodeId id = last; id >= 0; --id) {
      if (!needed[id] || known_.contains(id)) continue;
      nodes.push_back(id);
      for (const View& operand : body_.nodes[id].operands) needed[operand.node] = true;
    }
    std::ranges::reverse(nodes);
    std::vector<View> results(nodes.size());
    std::ranges::transform(nodes, results.begin(), std::bind_front(Whole, std::cref(body_)));
    const Excerpt excerpt = Extract(body_, nodes, results);
    std::vector<Value> inputs;
    std::vector<bool> fixed;
    for (const View& read : excerpt.reads) {
      const Value rows = Rows(read);
      fixed.push_back(IsFixed(rows.view));
      inputs.push_back(fixed.back() ? b_.Slice(rows, 0, 0, 1) : rows);
    }
    const std::vector<Value> values = b_.Call(Batched(excerpt.graph, passes_, fixed), inputs);
    for (const auto [id, rows] : std::views::zip(nodes, values)) known_[id] = rows;
  }

  void AddDelay(const State& state) {
    const Value next = Rows(body_.results[state.output]);
    const Value first = b_.Reshape(FirstOf(state), {1, next.size(1)});
    SetInput(state.input, b_.Concat(std::array{first, b_.Slice(next, 0, 0, passes_ - 1)}, 0));
    last_[state.input] = b_.Slice(next, 0, passes_ - 1, 1);
  }

  // Those of its nodes that anything else reads, and its states, from which any other follows.
  std::vector<NodeId> FindKept(const Cycle& scan) const {
    std::vector<bool> read(body_.nodes.size());
    for (NodeId id = 0; id < std::ssize(body_.nodes); ++id) {
      if (std::ranges::binary_search(scan.nodes, id)) continue;
      for (const View& operand : body_.nodes[id].operands) read[operand.node] = true;
    }
    for (int32_t output = 0; output < std::ssize(body_.results); ++output) {
      if (!std::ranges::contains(scan.states, output, &State::output))
        read[body_.results[output].node] = true;
    }
    std::vector<NodeId> kept = scan.nodes;
    std::erase_if(kept, [&](NodeId id) { return !read[id] && !body_.nodes[id].as<Input>(); });
    return kept;
  }

  void AddScan(const Cycle& scan) {
    const std::vector<NodeId> kept = FindKept(scan);
    const Excerpt cell = CellOf(body_, scan, kept, [&](const Input& input) {
      return inputs_.contains(input.port) && IsFixed(inputs_.at(input.port).view);
    });
    std::vector<Value> first, operands;
    first.reserve(scan.states.size());
    for (const State& state : scan.states) first.push_back(FirstOf(state));
    operands.reserve(cell.reads.size());
    for (const View& read : cell.reads) operands.push_back(Rows(read));
    b_.set_origin(body_.nodes[scan.nodes.back()].origin);
    const std::vector<Value> results =
        b_.RepeatRows(passes_, first, operands,
                      [&](std::span<const Value> inputs) { return b_.Call(cell.graph, inputs); });
    for (const auto [state, last] : std::views::zip(scan.states, results))
      last_[state.input] = last;
    for (const auto [id, rows] : std::views::zip(kept, results | std::views::drop(first.size())))
      known_[id] = rows;
  }

  Builder& b_;
  const Lifting& lifting_;
  const Graph& body_;
  int64_t passes_;
  std::span<const Value> first_;
  std::map<NodeId, Value> known_;           // [passes, size].
  std::map<int32_t, Value> inputs_, last_;  // By input.
};

// Whole blocks of passes go in a loop of their own, and the rest after it.
std::vector<Value> Lift(Builder& b, const Loop& loop, const Lifting& lifting,
                        std::span<const Value> operands) {
  const size_t outputs = loop.body->outputs.size();
  const int64_t passes = lifting.passes, blocks = loop.count / passes, rest = loop.count % passes;
  const std::span first = operands.first(loop.carried), scanned = operands.subspan(loop.carried);
  if (passes == loop.count) return Lifter(b, lifting, passes).Run(first, scanned, outputs);
  std::vector<Value> in_blocks, after;
  for (const Value& rows : scanned) {
    if (!IsFixed(rows.view))
      in_blocks.push_back(
          b.Reshape(b.Slice(rows, 0, 0, blocks * passes), {blocks, passes, rows.size(1)}));
    after.push_back(b.Slice(rows, 0, blocks * passes, rest));
  }
  std::vector<Value> results = b.Repeat(blocks, first, in_blocks, [&](auto carried, auto slices) {
    std::vector<Value> own;
    own.reserve(scanned.size());
    auto slice = slices.begin();
    for (const Value& rows : scanned)
      own.push_back(IsFixed(rows.view) ? b.Slice(rows, 0, 0, passes) : *slice++);
    return Lifter(b, lifting, passes).Run(carried, own, outputs);
  });
  if (rest == 0) return results;
  std::vector<Value> last =
      Lifter(b, lifting, rest).Run(std::span(results).first(loop.carried), after, outputs);
  for (size_t index = loop.carried; index < outputs; ++index) {
    const Value earlier = b.Reshape(results[index], {blocks * passes, last[index].size(1)});
    last[index] = b.Concat(std::array{earlier, last[index]}, 0);
  }
  return last;
}

// Whether Batched takes the node, and it has elements.
bool CanBatch(const Node& node) {
  return node.size > 0 &&
         (node.as<Input>() || node.as<Constant>() || node.as<Map>() || node.as<Gather>() ||
          node.as<Join>() || node.as<Reduce>() || node.as<Product>());
}

// Whether it is nothing but maps of one size, and carries them in their own order.
bool IsScanAlready(const Graph& body) {
  if (body.states.empty()) return false;
  const int64_t size = body.results[0].size();
  const auto is_map = [&](const Node& node) {
    return node.operands.empty() || (node.as<Map>() && node.size == size);
  };
  const auto in_order = [&](const State& state) { return body.results[state.output].Shows(size); };
  return std::ranges::all_of(body.nodes, is_map) && std::ranges::all_of(body.states, in_order);
}

// How many passes have room in `block` elements.
int64_t PassesWithin(const Node& node, const Graph& body, int64_t block) {
  int64_t widest = 1;
  bool has_weights = false;
  const auto is_weight = [&](const View& view) {
    const auto* input = body.nodes[view.node].as<Input>();
    return input != nullptr && input->port >= node.as<Loop>()->carried &&
           input->port < std::ssize(node.operands) && IsFixed(node.operands[input->port]);
  };
  for (const State& state : body.states)
    widest = std::max(widest, body.results[state.output].size());
  for (const Node& own : body.nodes) {
    if (!own.operands.empty()) widest = std::max(widest, own.size);
    has_weights = has_weights || own.as<Product>() ||
                  (own.as<Reduce>() && std::ranges::any_of(own.operands, is_weight));
  }
  const int64_t most = std::min(kPassesForProducts * block, kMostElements);
  return std::max(block / widest, has_weights ? std::min(kPassesForProducts, most / widest) : 0);
}

// Absent where the loop stays as it is. Only an outermost loop becomes a loop of blocks.
std::optional<Lifting> Prepare(const Node& node, int64_t block, bool outermost) {
  const Loop& loop = *node.as<Loop>();
  const auto is_empty = [](const View& view) { return view.size() == 0; };
  if (loop.count < kLeastPasses || !std::ranges::all_of(loop.body->nodes, CanBatch) ||
      std::ranges::any_of(loop.body->results, is_empty))
    return std::nullopt;
  Graph body = SimplifyLayouts(*loop.body);
  for (int32_t index = 0; index < loop.carried; ++index) body.states.push_back({index, index});
  Lifting lifting{CutStates(body)};
  lifting.cycles = FindCycles(lifting.pieces.graph, lifting.pieces.graph.states);
  if (std::ranges::contains(lifting.cycles, Cycle::Kind::kOther, &Cycle::kind) ||
      IsScanAlready(body))
    return std::nullopt;
  const int64_t passes = PassesWithin(node, lifting.pieces.graph, block);
  lifting.passes = loop.count <= 2 * passes ? loop.count : passes;
  if (passes < kLeastPasses || (lifting.passes < loop.count && !outermost)) return std::nullopt;
  return lifting;
}

Graph Rebuilt(const Graph& graph, const std::map<const Node*, Lifting>& liftings) {
  return Rewritten(graph, [&](Builder& builder) -> Builder::Rule {
    return [&](const Node& node, std::span<const Value> operands) -> std::vector<Value> {
      if (!liftings.contains(&node)) return {};
      return Lift(builder, *node.as<Loop>(), liftings.at(&node), operands);
    };
  });
}

void FindLiftings(const Graph& graph, int64_t block, bool outermost,
                  std::map<const Node*, Lifting>& liftings) {
  for (const Node& node : graph.nodes) {
    const auto* loop = node.as<Loop>();
    if (loop == nullptr) continue;
    if (std::optional<Lifting> lifting = Prepare(node, block, outermost))
      liftings.emplace(&node, *std::move(lifting));
    FindLiftings(*loop->body, block, /*outermost=*/false, liftings);
  }
}

}  // namespace

Graph LiftLoops(const Graph& graph, int64_t block) {
  std::map<const Node*, Lifting> liftings;
  FindLiftings(graph, block, /*outermost=*/true, liftings);
  if (liftings.empty()) return graph;
  // What is lifted can pass a builder's limits, where the loop did not.
  return Catching([&] { return Rebuilt(graph, liftings); }).value_or(graph);
}

}  // namespace rondo::graph

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "graph/passes.h"

namespace rondo::graph {
namespace {

// The most elements of one node or view that are followed. A larger copy stays as it is.
constexpr int64_t kMostElements = 1 << 19;
constexpr size_t kMostParts = 64;

// An element of a node in the new graph.
struct Element {
  NodeId node = 0;
  int32_t index = 0;
  uint32_t path = 0;  // The same for elements that came through the same parts of joins.

  auto operator<=>(const Element&) const = default;
};

using Elements = std::vector<Element>;

// The offsets of a view, without the modes that only repeat them.
std::vector<int64_t> DistinctOffsets(const View& view) {
  View moving{view.node, view.offset, {Layout()}};
  const Layout flat = view.flat();
  for (const Layout::Mode& mode : flat.modes()) {
    if (mode.stride != 0) moving.axes[0].Append(mode);
  }
  return moving.Offsets();
}

// A view of `node` with the axes of `like`, whose DistinctOffsets are those, if there is one.
std::optional<View> Refit(const View& like, NodeId node, const std::vector<int64_t>& offsets) {
  View view{node, offsets[0]};
  int64_t block = std::ssize(offsets);
  for (const Layout& axis : like.axes) {
    Layout& fitted = view.axes.emplace_back();
    for (const Layout::Mode& mode : axis.modes()) {
      if (mode.stride != 0) block /= mode.size;
      std::vector<int64_t> along(mode.stride == 0 ? 1 : mode.size);
      for (int64_t at = 0; at < std::ssize(along); ++at) along[at] = offsets[at * block];
      const std::optional<Layout> part =
          mode.stride == 0 ? Layout(mode.size, 0) : Layout::Fit(along);
      if (!part) return std::nullopt;
      fitted = Layout::Merge(std::vector{fitted, *part});
    }
  }
  // The modes fit one by one. Their sums have to fit too.
  View moving{node, view.offset};
  for (size_t axis = 0; axis < like.axes.size(); ++axis) {
    Layout indices;
    int64_t place = like.axes[axis].size();
    for (const Layout::Mode& mode : like.axes[axis].modes()) {
      place /= mode.size;
      if (mode.stride != 0) indices.Append({mode.size, place});
    }
    const auto selected = view.axes[axis].Select(0, {&indices, 1});
    if (!selected) return std::nullopt;
    moving.axes.push_back((*selected)[0]);
  }
  return moving.Offsets() == offsets ? std::optional(view) : std::nullopt;
}

// The elements that go from one node to a join.
struct Moves {
  std::vector<int64_t> from, to;
};

struct Part {
  View from;
  Join::Part to;
};

// The part that does the longest run of moves from `first` on.
Part LongestPart(const Moves& moves, NodeId source, int64_t first) {
  const std::span from = std::span(moves.from).subspan(first),
                  to = std::span(moves.to).subspan(first);
  const auto part = [&](const Layout& read, const Layout& written) {
    return Part{{source, from[0], {read}}, {to[0], written}};
  };
  const std::optional<Layout> all_read = Layout::Fit(from), all_written = Layout::Fit(to);
  if (all_read && all_written) return part(*all_read, *all_written);
  Layout read, written;
  for (int64_t block = 1; 2 * block <= std::ssize(from); block = read.size()) {
    const int64_t from_step = from[block] - from[0], to_step = to[block] - to[0];
    int64_t end = block;
    while (end < std::ssize(from) && from[end] == from[end - block] + from_step &&
           to[end] == to[end - block] + to_step)
      ++end;
    if (end < 2 * block) break;
    read = Layout::Merge(std::vector{Layout(end / block, from_step), read});
    written = Layout::Merge(std::vector{Layout(end / block, to_step), written});
  }
  return part(read, written);
}

// It stops once there are too many.
void AddParts(const Moves& moves, NodeId source, std::vector<Part>& parts) {
  for (int64_t first = 0; first < std::ssize(moves.to) && parts.size() <= kMostParts;
       first += parts.back().from.size()) {
    parts.push_back(LongestPart(moves, source, first));
  }
}

// A join that gives those elements, unless it would need many parts. A source's elements are taken
// all together or path by path, whichever needs fewer.
std::optional<Node> Assemble(const Elements& elements, const Node& like) {
  std::map<NodeId, std::pair<Moves, std::map<uint32_t, Moves>>> sources;
  for (int64_t at = 0; at < std::ssize(elements); ++at) {
    auto& [all, by_path] = sources[elements[at].node];
    for (Moves* moves : {&all, &by_path[elements[at].path]}) {
      moves->from.push_back(elements[at].index);
      moves->to.push_back(at);
    }
  }
  Node join{Join(), like.type, std::ssize(elements), {}, like.origin};
  for (const auto& [source, moves] : sources) {
    std::vector<Part> together, apart;
    AddParts(moves.first, source, together);
    for (const auto& [path, own] : moves.second) AddParts(own, source, apart);
    for (const Part& part : together.size() <= apart.size() ? together : apart) {
      join.operands.push_back(part.from);
      std::get<Join>(join.kind).parts.push_back(part.to);
    }
    if (join.operands.size() > kMostParts) return std::nullopt;
  }
  return join;
}

class Simplifier {
 public:
  Simplifier(const Graph& graph, int64_t& budget)
      : old_(graph), budget_(budget), placed_(graph.nodes.size()), traces_(graph.nodes.size()) {}

  Graph Run() && {
    for (NodeId id = 0; id < std::ssize(old_.nodes); ++id) {
      traces_[id] = Trace(old_.nodes[id]);
      // Long chains of such nodes would otherwise be placed by as deep a recursion.
      if (traces_[id].empty() || !Assemble(traces_[id], old_.nodes[id])) Place(id);
    }
    for (const View& result : old_.results) new_.results.push_back(RewriteResult(result));
    Prune(new_);
    return std::move(new_);
  }

 private:
  bool Affords(int64_t elements) {
    if (elements == 0 || elements > kMostElements || elements > budget_) return false;
    budget_ -= elements;
    return true;
  }

  Element At(NodeId id, int64_t index) const {
    if (!traces_[id].empty()) return traces_[id][index];
    return {placed_[id].value_or(0), static_cast<int32_t>(index)};
  }

  Elements Read(NodeId id, const std::vector<int64_t>& offsets) const {
    Elements elements(offsets.size());
    std::ranges::transform(offsets, elements.begin(), [&](int64_t at) { return At(id, at); });
    return elements;
  }

  // Where each element comes from, for a node that only moves elements. Otherwise empty.
  Elements Trace(const Node& node) {
    const auto* map = node.as<Map>();
    const auto* indices =
        node.as<Gather>() ? old_.nodes[node.operands[1].node].as<Constant>() : nullptr;
    const bool moves = node.as<Join>() || indices || (map && map->op == Op::kCopy);
    if (!moves || !Affords(node.size)) return {};
    const View& first = node.operands[0];
    if (map) return Read(first.node, first.Offsets());
    if (indices) {
      std::vector<int64_t> offsets = node.operands[1].Offsets();
      for (int64_t at = 0; at < node.size; ++at) {
        offsets[at] = first.offset + first.axes[0].At(indices->values->integers[offsets[at]]) +
                      first.axes[1].At(at);
      }
      return Read(first.node, offsets);
    }
    Elements elements(node.size);
    for (size_t index = 0; index < node.operands.size(); ++index) {
      const Join::Part& part = node.as<Join>()->parts[index];
      const Elements own = Read(node.operands[index].node, node.operands[index].Offsets());
      const std::vector<int64_t> places = part.layout.Offsets();
      for (size_t at = 0; at < own.size(); ++at) {
        Element& element = elements[part.offset + places[at]] = own[at];
        element.path = element.path * 1021 + static_cast<uint32_t>(index) + 1;
      }
    }
    return elements;
  }

  NodeId Append(Node node) {
    new_.nodes.push_back(std::move(node));
    return static_cast<NodeId>(new_.nodes.size() - 1);
  }

  // The node of the new graph that holds the whole value.
  NodeId Place(NodeId id) {
    if (const std::optional<NodeId> placed = placed_[id]) return *placed;
    const Node& node = old_.nodes[id];
    std::optional<Node> own = traces_[id].empty() ? std::nullopt : Assemble(traces_[id], node);
    if (!own) {
      own = node;
      for (View& operand : own->operands) operand = Rewrite(operand, node);
      if (auto* loop = std::get_if<Loop>(&own->kind)) {
        loop->body = std::make_shared<Graph>(Simplifier(*loop->body, budget_).Run());
      }
    }
    return placed_[id].emplace(Append(*std::move(own)));
  }

  // Whether a node of that kind can read through such a view.
  static bool Takes(const Node& reader, const View& view) {
    if (reader.as<MatrixProduct>()) return IsMatrix(view);
    if (view.axes.size() != 2 || !(reader.as<Loop>() || reader.as<Gather>())) return true;
    return view.axes[0].modes().size() <= 1 && (reader.as<Gather>() || view.axes[1].contiguous());
  }

  View Rewrite(const View& view, const Node& reader) {
    if (!traces_[view.node].empty() && Affords(view.flat().distinct())) {
      const std::vector<int64_t> offsets = DistinctOffsets(view);
      std::optional<View> other = AtSource(view, offsets);
      if (!other) other = InSmallerJoin(view, offsets);
      if (other && Takes(reader, *other)) return *other;
    }
    return {Place(view.node), view.offset, view.axes};
  }

  std::optional<View> AtSource(const View& view, std::vector<int64_t> offsets) const {
    const NodeId source = At(view.node, offsets[0]).node;
    for (int64_t& offset : offsets) {
      if (At(view.node, offset).node != source) return std::nullopt;
      offset = At(view.node, offset).index;
    }
    return Refit(view, source, offsets);
  }

  std::optional<View> InSmallerJoin(const View& view, std::vector<int64_t> offsets) {
    std::vector<int64_t> used = offsets;
    std::ranges::sort(used);
    used.erase(std::ranges::unique(used).begin(), used.end());
    if (4 * std::ssize(used) > 3 * old_.nodes[view.node].size) return std::nullopt;
    for (int64_t& offset : offsets) offset = std::ranges::lower_bound(used, offset) - used.begin();
    std::optional<View> other = Refit(view, 0, offsets);
    const Elements elements = Read(view.node, used);
    if (other && !smaller_.contains(elements)) {
      std::optional<Node> join = Assemble(elements, old_.nodes[view.node]);
      if (!join) return std::nullopt;
      smaller_[elements] = Append(*std::move(join));
    }
    if (other) other->node = smaller_[elements];
    return other;
  }

  // A join of its own, in the result's order, can write straight to the output.
  View RewriteResult(const View& view) {
    if (!traces_[view.node].empty() && Affords(view.size())) {
      if (const std::optional<View> other = AtSource(view, DistinctOffsets(view))) return *other;
      if (std::optional join = Assemble(Read(view.node, view.Offsets()), old_.nodes[view.node])) {
        return {Append(*std::move(join)), 0, RowMajor(view.shape())};
      }
    }
    return {Place(view.node), view.offset, view.axes};
  }

  const Graph& old_;
  int64_t& budget_;
  Graph new_{{}, old_.inputs, old_.outputs, {}, old_.states};
  std::vector<std::optional<NodeId>> placed_;
  std::vector<Elements> traces_;
  std::map<Elements, NodeId> smaller_;
};

}  // namespace

Graph SimplifyLayouts(const Graph& graph, int64_t budget) {
  return Simplifier(graph, budget).Run();
}

}  // namespace rondo::graph

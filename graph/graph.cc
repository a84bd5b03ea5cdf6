#include "graph/graph.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace rondo::graph {
namespace {

// Counts stop here, so that sums of them cannot overflow.
constexpr double kMostWork = 0x1p60;

std::string TextOf(const View& view) {
  std::string axes;
  for (const Layout& axis : view.axes) axes += (axes.empty() ? "" : ", ") + axis.Text();
  return Format("%{}{}[{}]", view.node, view.offset == 0 ? "" : Format("+{}", view.offset), axes);
}

struct Describer {
  std::string operator()(const Input& input) const {
    return "input " + Quoted(graph.inputs[input.port].name);
  }
  std::string operator()(const Constant&) const { return "constant"; }
  std::string operator()(const Map& map) const { return std::string(Name(map.op)); }
  std::string operator()(const Gather&) const { return "gather"; }
  std::string operator()(const Join&) const { return "join"; }
  std::string operator()(const Reduce& reduce) const {
    return "reduce " + std::string(Name(reduce.reduction));
  }
  std::string operator()(const Product& product) const {
    return Format("product to {}{}", product.outputs,
                  product.activation == Op::kCopy ? "" : Format(", {}", Name(product.activation)));
  }
  std::string operator()(const Recurrence& layer) const {
    return Format("{} of {}", Name(layer.spec.cell), layer.spec.hidden_size);
  }
  std::string operator()(const TrainedRecurrence& layer) const {
    return (*this)(Recurrence{layer.spec});
  }
  std::string operator()(const RecurrenceGradient&) const { return "gradient of"; }
  std::string operator()(const MatrixProduct&) const { return "matrix product"; }
  std::string operator()(const Scatter&) const { return "scatter"; }
  std::string operator()(const Loop& loop) const { return Format("loop {} times", loop.count); }
  std::string operator()(const ResultOf& result) const {
    return Format("result {} of", result.output);
  }

  const Graph& graph;
};

void Print(const Graph& graph, const std::string& indent, std::string& text) {
  for (size_t id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph.nodes[id];
    text +=
        Format("{}%{} = {} {}: {}", indent, id, node.size,
               node.type == Type::kFloat ? "f32" : "i64", std::visit(Describer{graph}, node.kind));
    for (const View& operand : node.operands) text += " " + TextOf(operand);
    text += node.origin.empty() || node.as<Constant>() ? "\n" : Format("  # {}\n", node.origin);
    if (const auto* loop = node.as<Loop>()) Print(*loop->body, indent + "  ", text);
  }
  for (size_t output = 0; output < graph.outputs.size(); ++output) {
    text += Format("{}output {} = {}\n", indent, Quoted(graph.outputs[output].name),
                   TextOf(graph.results[output]));
  }
  for (const State& state : graph.states) {
    text += Format("{}state {} <- {}\n", indent, Quoted(graph.inputs[state.input].name),
                   Quoted(graph.outputs[state.output].name));
  }
}

double WorkOf(const Node& node) {
  const auto times = [](int64_t a, int64_t b) {
    return static_cast<double>(a) * static_cast<double>(b);
  };
  if (const auto* product = node.as<Product>()) {
    return times(product->places, std::ssize(*product->weights));
  }
  if (const auto* layer = node.as<Recurrence>()) {
    return times(node.operands[0].size() / layer->spec.input_size,
                 std::ssize(*layer->weights) * layer->spec.parameters());
  }
  if (const auto* layer = node.as<TrainedRecurrence>()) {
    return times(node.operands[0].size() / layer->spec.input_size,
                 node.operands[1].axes[0].size() * layer->spec.parameters());
  }
  if (node.as<MatrixProduct>()) return times(node.size, node.operands[0].axes[2].size());
  if (const auto* loop = node.as<Loop>()) return times(loop->count, Work(*loop->body));
  if (node.as<Reduce>()) return times(node.size, node.operands[0].axes[1].size());
  return node.operands.empty() ? 0 : static_cast<double>(node.size);
}

}  // namespace

std::string_view Name(Reduction reduction) {
  constexpr std::array kNames = {"sum", "product", "max", "min", "arg_max", "arg_min", "dot"};
  return kNames[std::to_underlying(reduction)];
}

std::vector<Layout> RowMajor(const Shape& shape) {
  std::vector<Layout> axes(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    axes[axis] = Layout(shape[axis], stride);
  }
  return axes;
}

std::pair<int64_t, int64_t> View::Bounds() const {
  std::pair bounds(offset, offset);
  for (const Layout& axis : axes) {
    for (const Layout::Mode& mode : axis.modes()) {
      (mode.stride < 0 ? bounds.first : bounds.second) += (mode.size - 1) * mode.stride;
    }
  }
  return bounds;
}

std::vector<int32_t> CountUses(const Graph& graph) {
  std::vector<int32_t> uses(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    for (const View& operand : node.operands) ++uses[operand.node];
  }
  for (const View& result : graph.results) ++uses[result.node];
  return uses;
}

std::map<NodeId, std::map<int32_t, NodeId>> FindResults(const Graph& graph) {
  std::map<NodeId, std::map<int32_t, NodeId>> results;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    if (const auto* result = node.as<ResultOf>())
      results[node.operands[0].node][result->output] = id;
  }
  return results;
}

bool IsMatrix(const View& view) {
  const auto within = [](const Layout& inner, const Layout& outer) {
    return inner.contiguous() && outer.modes().size() <= 1 &&
           (outer.size() == 1 || outer.At(1) >= inner.size());
  };
  const Layout &rows = view.axes[view.axes.size() - 2], &depth = view.axes.back();
  return within(depth, rows) || within(rows, depth);
}

Shape View::shape() const {
  Shape sizes;
  for (const Layout& axis : axes) sizes.push_back(axis.size());
  return sizes;
}

std::vector<int64_t> View::Offsets() const {
  std::vector<int64_t> offsets = flat().Offsets();
  for (int64_t& own : offsets) own += offset;
  return offsets;
}

void Prune(Graph& graph) {
  std::vector<bool> needed(graph.nodes.size());
  for (const View& result : graph.results) needed[result.node] = true;
  for (size_t id = graph.nodes.size(); id-- > 0;) {
    if (!needed[id]) continue;
    for (const View& operand : graph.nodes[id].operands) needed[operand.node] = true;
  }
  std::vector<NodeId> renamed(graph.nodes.size());
  std::vector<Node> kept;
  for (size_t id = 0; id < graph.nodes.size(); ++id) {
    if (!needed[id]) continue;
    renamed[id] = static_cast<NodeId>(kept.size());
    kept.push_back(std::move(graph.nodes[id]));
    for (View& operand : kept.back().operands) operand.node = renamed[operand.node];
  }
  for (View& result : graph.results) result.node = renamed[result.node];
  graph.nodes = std::move(kept);
}

std::string Print(const Graph& graph) {
  std::string text;
  Print(graph, "", text);
  return text;
}

int64_t Work(const Node& node) { return static_cast<int64_t>(std::min(WorkOf(node), kMostWork)); }

int64_t Work(const Graph& graph) {
  double work = 1;
  for (const Node& node : graph.nodes) work += WorkOf(node);
  return static_cast<int64_t>(std::min(work, kMostWork));
}

}  // namespace rondo::graph

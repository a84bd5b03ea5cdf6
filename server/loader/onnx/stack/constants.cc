#include "server/loader/onnx/stack/constants.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "graph/interpreter.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/import/importer.h"

namespace rondo::onnx::stack {
namespace {

// How many more values the nodes may read than the file has bytes.
constexpr int64_t kSpareValues = 1 << 25;

// A file with no inputs, whose outputs are what `varying` read. Counts those reads.
Model ConstantPart(const Model& file, std::span<const Node* const> varying,
                   std::map<std::string, int64_t>& reads) {
  Model part = file;
  Graph& graph = *part.mutable_graph();
  graph.clear_input();
  graph.clear_output();
  graph.clear_node();
  for (const Node* node : varying) {
    for (const std::string& name : node->input()) ++reads[name];
    if (const Attribute* value = FindAttribute(*node, "value")) {
      *graph.add_initializer() = value->t();
      graph.mutable_initializer()->rbegin()->set_name(ValueName(*node));
      ++reads[ValueName(*node)];
    }
  }
  const auto give = [&](const std::string& name) {
    if (!name.empty() && reads.contains(name)) graph.add_output()->set_name(name);
  };
  for (const Tensor& tensor : graph.initializer()) give(tensor.name());
  const std::set<const Node*> left_out(varying.begin(), varying.end());
  for (const Node& node : file.graph().node()) {
    if (left_out.contains(&node)) continue;
    *graph.add_node() = node;
    std::ranges::for_each(node.output(), give);
  }
  return part;
}

}  // namespace

std::vector<const Node*> VaryingNodes(const Graph& graph) {
  std::set<std::string_view> constants = {""};
  for (const Tensor& tensor : graph.initializer()) constants.insert(tensor.name());
  const auto is_constant = [&](const std::string& name) { return constants.contains(name); };
  // An inner graph may read any value from around it.
  const auto holds_graph = [](const Attribute& at) { return at.has_g() || !at.graphs().empty(); };
  std::vector<const Node*> varying;
  for (const Node& node : graph.node()) {
    if (std::ranges::all_of(node.input(), is_constant) &&
        std::ranges::none_of(node.attribute(), holds_graph)) {
      constants.insert(node.output().begin(), node.output().end());
    } else {
      varying.push_back(&node);
    }
  }
  return varying;
}

Result<NamedTensors> FoldConstants(const Model& file, std::span<const Node* const> varying,
                                   int64_t memory_bytes) {
  std::map<std::string, int64_t> reads;
  RONDO_ASSIGN(const auto importer,
               Importer::Open(ConstantPart(file, varying, reads), memory_bytes));
  RONDO_ASSIGN(const graph::Graph folded, importer->Import({}));
  double read = 0;
  for (const graph::Port& port : folded.outputs)
    read += static_cast<double>(reads[port.name]) * static_cast<double>(Elements(port.shape));
  if (read > static_cast<double>(file.ByteSizeLong() + kSpareValues))
    return Invalid("its constants are far larger than the file");
  RONDO_ASSIGN(const std::vector<graph::Scalars> values, graph::Interpret(folded, {}));
  NamedTensors constants;
  for (size_t index = 0; index < values.size(); ++index) {
    const graph::Port& port = folded.outputs[index];
    constants[port.name] = graph::ToTensor(values[index], port.type, port.shape);
  }
  return constants;
}

std::string ValueName(const Node& node) {
  return "rondo/value/" + (node.output().empty() ? "" : node.output(0));
}

}  // namespace rondo::onnx::stack

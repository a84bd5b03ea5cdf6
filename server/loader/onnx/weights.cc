#include "server/loader/onnx/weights.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <string_view>
#include <utility>

#include "server/loader/onnx/file.h"
#include "server/model/rearrange.h"

namespace rondo::onnx {
namespace {

bool IsConstant(const Node& node) {
  return IsStandard(node) && node.op_type() == "Constant" && node.output_size() == 1 &&
         node.attribute_size() == 1 && node.attribute(0).has_t();
}

bool HoldsFloats(const Tensor& tensor) {
  return TypeOf(tensor.data_type()).transform(IsFloat).value_or(false);
}

// Only their graphs, and not their functions.
void ForEachGraph(Graph& graph, const std::function<void(Graph&)>& visit) {
  std::ignore = ForEach(graph, Graph::descriptor(), [&](google::protobuf::Message& part) {
    visit(static_cast<Graph&>(part));
    return Status();
  });
}

bool IsSetting(const Node& node, int input) {
  constexpr std::pair<std::string_view, int> kFirstSettings[] = {{"BatchNormalization", 3},
                                                                 {"Clip", 1},
                                                                 {"Dropout", 1},
                                                                 {"Pad", 1},
                                                                 {"Pow", 1},
                                                                 {"STFT", 1},
                                                                 {"Shape", 0}};
  return std::ranges::any_of(kFirstSettings, [&](const auto& first) {
    return first.first == node.op_type() && input >= first.second;
  });
}

bool Multiplies(const Node& node, int input) {
  constexpr std::string_view kProducts[] = {"Conv", "ConvTranspose", "Gemm", "MatMul"};
  return input >= 1 && input <= 3 &&
         (IsRecurrent(node) || std::ranges::contains(kProducts, node.op_type()));
}

}  // namespace

void ForEachConstant(Model& file, const std::function<void(const std::string&, Tensor&)>& visit) {
  ForEachGraph(*file.mutable_graph(), [&](Graph& graph) {
    for (Tensor& tensor : *graph.mutable_initializer()) visit(tensor.name(), tensor);
    for (Node& node : *graph.mutable_node()) {
      if (IsConstant(node)) visit(node.output(0), *node.mutable_attribute(0)->mutable_t());
    }
  });
}

std::set<std::string> FindWeights(Model& file) {
  if (IsSavedModule(file))
    return file.graph().initializer() | std::views::transform(&Tensor::name) |
           std::ranges::to<std::set>();
  std::set<std::string> initializers, read, multiplied, weights;
  ForEachGraph(*file.mutable_graph(), [&](const Graph& graph) {
    for (const Tensor& tensor : graph.initializer()) {
      if (HoldsFloats(tensor) && tensor.dims_size() > 0) initializers.insert(tensor.name());
    }
    for (const Node& node : graph.node()) {
      for (int input = 0; input < node.input_size(); ++input) {
        if (!IsSetting(node, input)) read.insert(node.input(input));
        if (Multiplies(node, input)) multiplied.insert(node.input(input));
      }
    }
  });
  ForEachConstant(file, [&](const std::string& name, const Tensor& tensor) {
    const bool learned =
        initializers.empty() || initializers.contains(name) || multiplied.contains(name);
    if (tensor.dims_size() > 0 && read.contains(name) && learned) weights.insert(name);
  });
  return weights;
}

std::set<std::string> FindFirstStates(const Model& file) {
  constexpr int kFirstState = 5;
  std::map<std::string, const Node*> sources;
  std::vector<std::string> pending;
  for (const Node& node : file.graph().node()) {
    for (const std::string& output : node.output()) sources[output] = &node;
    if (IsRecurrent(node))
      std::ranges::copy(node.input() | std::views::drop(kFirstState), std::back_inserter(pending));
  }
  std::set<std::string> reached;
  while (!pending.empty()) {
    const std::string name = std::move(pending.back());
    pending.pop_back();
    if (name.empty() || !reached.insert(name).second || !sources.contains(name)) continue;
    if (sources[name]->op_type() != "Shape")
      std::ranges::copy(sources[name]->input(), std::back_inserter(pending));
  }
  return reached;
}

void RemoveConstants(Model& file, const std::set<std::string>& names) {
  ForEachGraph(*file.mutable_graph(), [&](Graph& graph) {
    google::protobuf::erase_if(*graph.mutable_initializer(),
                               [&](const Tensor& tensor) { return names.contains(tensor.name()); });
    google::protobuf::erase_if(*graph.mutable_input(),
                               [&](const Value& input) { return names.contains(input.name()); });
    google::protobuf::erase_if(*graph.mutable_node(), [&](const Node& node) {
      return IsConstant(node) && names.contains(node.output(0));
    });
  });
}

void SetValues(const rondo::Tensor& values, Tensor& tensor) {
  tensor.clear_float_data();
  tensor.clear_int32_data();
  tensor.clear_double_data();
  tensor.set_raw_data(
      Converted(values.view(), TypeOf(tensor.data_type()).value_or(DType::kF32)).bytes);
}

}  // namespace rondo::onnx

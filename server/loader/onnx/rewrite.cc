#include "server/loader/onnx/rewrite.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ranges>
#include <set>
#include <utility>

#include "base/format.h"
#include "base/text.h"
#include "server/loader/onnx/file.h"
#include "server/model/rearrange.h"

namespace rondo::onnx {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<Node>;

constexpr int32_t kTensorAttribute = 4, kIntegersAttribute = 7;
constexpr int64_t kMaxConstantValues = 1 << 20;

Result<Tensor> Filled(const Value& input, double value) {
  RONDO_ASSIGN(Port port, PortOf(input, Shape()));
  std::ranges::replace(port.shape, kAnySize, 1);
  if (Elements(port.shape) > kMaxConstantValues) {
    return Invalid("the config fixes {}, which has shape {}; the limit is {} values",
                   Quoted(port.name), ShapeText(port.shape), kMaxConstantValues);
  }
  const TensorView wide{DType::kF64, {1}, {reinterpret_cast<const char*>(&value), sizeof(value)}};
  const rondo::Tensor own = Converted(wide, port.type);
  if (!IsFloat(port.type) && Converted(own.view(), DType::kF64).bytes != wide.bytes) {
    return Invalid("the config fixes {} at {}, which is no {}", Quoted(port.name), value,
                   Name(port.type));
  }
  Tensor tensor;
  tensor.set_name(port.name);
  tensor.set_data_type(NumberOf(port.type));
  tensor.mutable_dims()->Assign(port.shape.begin(), port.shape.end());
  for (int64_t i = 0; i < Elements(port.shape); ++i) tensor.mutable_raw_data()->append(own.bytes);
  return tensor;
}

Node& AddNode(Nodes& nodes, const char* kind, std::initializer_list<std::string> inputs,
              const std::string& output) {
  Node& node = *nodes.Add();
  node.set_op_type(kind);
  node.mutable_input()->Assign(inputs.begin(), inputs.end());
  node.add_output(output);
  return node;
}

void AddIntegers(Node& node, const char* name, std::initializer_list<int64_t> values) {
  Attribute& attribute = *node.add_attribute();
  attribute.set_name(name);
  attribute.set_type(kIntegersAttribute);
  attribute.mutable_ints()->Assign(values.begin(), values.end());
}

void AddTranspose(Nodes& nodes, const std::string& from, const std::string& to,
                  std::initializer_list<int64_t> order) {
  AddIntegers(AddNode(nodes, "Transpose", {from}, to), "perm", order);
}

// `names` counts the values that it adds.
void RemoveBatchFirstLayouts(Nodes& nodes, int& names) {
  const auto fresh = [&] { return Format("rondo/steps_first/{}", names++); };
  for (Node& node : std::exchange(nodes, {})) {
    Nodes after;
    if (IsRecurrent(node) && IntegerAttribute(node, "layout", 0) == 1) {
      node.mutable_attribute()->erase(
          std::ranges::find(node.attribute(), "layout", &Attribute::name));
      for (const int index : {0, 5, 6}) {  // X and the initial states.
        if (index >= node.input_size() || node.input(index).empty()) continue;
        const std::string given = std::exchange(*node.mutable_input(index), fresh());
        AddTranspose(nodes, given, node.input(index), {1, 0, 2});
      }
      for (int index = 0; index < node.output_size(); ++index) {
        if (node.output(index).empty()) continue;
        const std::string wanted = std::exchange(*node.mutable_output(index), fresh());
        index == 0 ? AddTranspose(after, node.output(index), wanted, {2, 0, 1, 3})
                   : AddTranspose(after, node.output(index), wanted, {1, 0, 2});
      }
    }
    nodes.Add(std::move(node));
    nodes.MergeFrom(after);
  }
}

}  // namespace

Status FixConstants(Model& model, const v1::ModelConfig& config) {
  Graph& graph = *model.mutable_graph();
  for (const auto& [name, value] : config.constants()) {
    const auto input = std::ranges::find(graph.input(), name, &Value::name);
    if (input == graph.input().end())
      return Invalid("the config fixes {}, which is no input of the graph", Quoted(name));
    const auto earlier = std::ranges::find(graph.initializer(), name, &Tensor::name);
    if (earlier != graph.initializer().end()) graph.mutable_initializer()->erase(earlier);
    RONDO_ASSIGN(*graph.add_initializer(), Filled(*input, value));
  }
  const auto constants =
      graph.initializer() | std::views::transform(&Tensor::name) | std::ranges::to<std::set>();
  google::protobuf::erase_if(*graph.mutable_input(),
                             [&](const Value& input) { return constants.contains(input.name()); });
  return {};
}

Result<Value> AddFilledLike(Graph& graph, const Value& input, double value,
                            const std::string& name) {
  Value output = input;
  output.mutable_type()->mutable_tensor_type()->clear_shape();
  RONDO_ASSIGN(Tensor one, Filled(output, value));
  one.add_dims(1);
  one.clear_name();
  AddNode(*graph.mutable_node(), "Shape", {input.name()}, name + "/shape");
  Attribute& attribute =
      *AddNode(*graph.mutable_node(), "ConstantOfShape", {name + "/shape"}, name).add_attribute();
  attribute.set_name("value");
  attribute.set_type(kTensorAttribute);
  *attribute.mutable_t() = std::move(one);
  output.set_name(name);
  return output;
}

void RemoveBatchFirstLayouts(Model& model) {
  int names = 0;
  for (Function& function : *model.mutable_functions())
    RemoveBatchFirstLayouts(*function.mutable_node(), names);
  std::ignore = ForEach<Graph>(model, [&](Graph& graph) {
    RemoveBatchFirstLayouts(*graph.mutable_node(), names);
    return Status();
  });
}

void ForgetInnerShapes(Model& model) {
  model.mutable_graph()->clear_value_info();
  for (Value& output : *model.mutable_graph()->mutable_output()) {
    if (output.type().has_tensor_type())
      output.mutable_type()->mutable_tensor_type()->clear_shape();
  }
}

}  // namespace rondo::onnx

#include "server/loader/onnx/causal/writer.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "base/text.h"
#include "graph/interpreter.h"
#include "server/loader/onnx/causal/subgraphs.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/import/importer.h"
#include "server/model/rearrange.h"

namespace rondo::onnx::causal {
namespace {

// ONNX's numbers for the types of attributes.
constexpr int32_t kInteger = 2, kTensor = 4, kIntegers = 7;
constexpr size_t kMostNodes = 1 << 18;

Attribute& Replace(Node& node, std::string_view name, int32_t type) {
  RemoveAttribute(node, name);
  Attribute& attribute = *node.add_attribute();
  attribute.set_name(name);
  attribute.set_type(type);
  return attribute;
}

// The importer's messages begin with the node's name, as ours will.
template <typename T>
T OrDecline(Result<T> result) {
  if (result) return *std::move(result);
  const std::string& message = result.error().message;
  const size_t colon = message.find(": ");
  Decline("cannot take one step alone: {}",
          colon == std::string::npos ? message : message.substr(colon + 2));
}

bool IsSmall(const Shape& shape) { return Elements(shape) <= kMostElements; }

std::string WithoutNames(Node node) {
  node.clear_name();
  node.clear_input();
  node.clear_output();
  return node.SerializeAsString();
}

}  // namespace

Node NodeOf(std::string_view op) {
  Node node;
  node.set_op_type(op);
  node.add_output("y");
  return node;
}

void SetAttribute(Node& node, std::string_view name, int64_t value) {
  Replace(node, name, kInteger).set_i(value);
}

void SetAttribute(Node& node, std::string_view name, std::span<const int64_t> values) {
  Replace(node, name, kIntegers).mutable_ints()->Assign(values.begin(), values.end());
}

void RemoveAttribute(Node& node, std::string_view name) {
  google::protobuf::erase_if(*node.mutable_attribute(),
                             [&](const Attribute& at) { return at.name() == name; });
}

void Writer::set_origin(const Node& node) {
  origin_name_ = node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name();
  origin_ = Format("{} node {}", IsStandard(node) ? node.op_type() : Quoted(node.op_type()),
                   Quoted(origin_name_));
}

std::string Writer::NewName() { return Format("rondo/step/{}", names_++); }

void Writer::Write(Node node, std::vector<std::string> reads) {
  if (nodes_.size() >= kMostNodes) Decline("makes a step of more than {} nodes", kMostNodes);
  for (const std::string& name : node.output()) {
    if (!name.empty()) node_of_[name] = nodes_.size();
  }
  nodes_.push_back({std::move(node), std::move(reads)});
}

graph::Graph Writer::Import(const Node& node,
                            const std::map<std::string, const Fact*>& reads) const {
  Model alone;
  *alone.mutable_opset_import() = file_.opset_import();
  if (!IsStandard(node) || HasSubgraphs(node)) *alone.mutable_functions() = file_.functions();
  Graph& graph = *alone.mutable_graph();
  *graph.add_node() = node;
  std::vector<Shape> shapes;
  for (const auto& [name, fact] : reads) {
    if (fact->constant) {
      (*graph.add_initializer() = *fact->constant).set_name(name);
      continue;
    }
    Value& input = *graph.add_input();
    input.set_name(name);
    input.mutable_type()->mutable_tensor_type()->set_elem_type(NumberOf(fact->type));
    shapes.push_back(fact->shape);
  }
  for (const std::string& name : node.output()) {
    if (!name.empty()) graph.add_output()->set_name(name);
  }
  return OrDecline(OrDecline(Importer::Open(std::move(alone), memory_bytes_))->Import(shapes));
}

std::vector<Fact> Writer::Add(Node node, std::span<const Fact> inputs, const Captures& captures) {
  std::map<std::string, const Fact*> reads;
  const auto read = [&](const Fact& fact) {
    if (fact.as<Sizes>()) LooksAhead("computes with the number of steps");
    if (fact.given()) reads[fact.name] = &fact;
    return fact.name;
  };
  node.set_name(origin_name_);
  node.clear_input();
  for (const Fact& input : inputs) node.add_input(read(input));
  ForEachCapture(node, [&](std::string& name) { name = read(captures.at(name)); });
  for (std::string& name : *node.mutable_output()) name = name.empty() ? "" : NewName();

  const graph::Graph alone = Import(node, reads);
  // The file's own functions may mean more to a trainer than their nodes say.
  const bool folds = alone.inputs.empty() && IsStandard(node) &&
                     std::ranges::all_of(alone.outputs, IsSmall, &graph::Port::shape);
  std::vector<graph::Scalars> values;
  if (folds) values = OrDecline(graph::Interpret(alone, {}));
  std::vector<Fact> facts(node.output_size());
  for (size_t index = 0; index < alone.outputs.size(); ++index) {
    const auto& [name, type, shape] = alone.outputs[index];
    Fact& fact = facts[std::ranges::find(node.output(), name) - node.output().begin()];
    fact = {Fixed(), name, type, shape};
    if (!folds) continue;
    fact.constant =
        std::make_shared<Tensor>(Encode(graph::ToTensor(values[index], type, shape).view()));
  }
  std::vector<std::string> names(node.input().begin(), node.input().end());
  ForEachCapture(node, [&](const std::string& name) { names.push_back(name); });
  Write(std::move(node), std::move(names));
  return facts;
}

Fact Writer::Constant(const Tensor& tensor, const std::string& name) {
  const std::optional<DType> type = TypeOf(tensor.data_type());
  if (!type) Decline("has a constant of an unknown type");
  Fact fact{Fixed(),
            name.empty() ? NewName() : name,
            *type,
            {tensor.dims().begin(), tensor.dims().end()}};
  if (IsSmall(fact.shape)) fact.constant = std::make_shared<Tensor>(tensor);
  fact.zero = IsAllZeros(tensor);
  Node node = NodeOf("Constant");
  node.set_output(0, fact.name);
  (*Replace(node, "value", kTensor).mutable_t() = tensor).clear_name();
  Write(std::move(node), {});
  return fact;
}

Fact Writer::Integers(std::span<const int64_t> values) {
  return Constant(Encode(rondo::Tensor::FromIntegers({std::ssize(values)}, values).view()));
}

Fact Writer::Number(DType type, double value) {
  const TensorView wide{DType::kF64, {}, {reinterpret_cast<const char*>(&value), sizeof(value)}};
  return Constant(Encode(Converted(wide, type).view()));
}

Fact Writer::OfSizes(Sizes sizes, DType type, const Shape& shape) {
  if (std::ranges::any_of(sizes, &Size::open)) return {std::move(sizes), "", type, shape};
  const auto values = sizes | std::views::transform(&Size::rest) | std::ranges::to<std::vector>();
  return Constant(
      Encode(Converted(rondo::Tensor::FromIntegers(shape, values).view(), type).view()));
}

Fact Writer::Reshape(const Fact& x, const Shape& shape) {
  if (std::ranges::contains(shape, 0)) Decline("makes a tensor with no elements");
  return Apply("Reshape", {x, Integers(shape)});
}

Fact Writer::Expand(const Fact& x, const Shape& shape) {
  return Apply("Expand", {x, Integers(shape)});
}

Fact Writer::Slice(const Fact& x, int64_t axis, int64_t first, int64_t count) {
  if (first == 0 && count == x.shape[axis]) return {Fixed(), x.name, x.type, x.shape};
  const auto one = [&](int64_t value) { return Integers(std::array{value}); };
  return Apply("Slice", {x, one(first), one(first + count), one(axis)});
}

Fact Writer::Concat(const std::vector<Fact>& parts, int64_t axis) {
  Node node = NodeOf("Concat");
  SetAttribute(node, "axis", axis);
  return Apply(node, parts);
}

Fact Writer::AddState(DType type, const Shape& shape) {
  const Fact state{Fixed(), NewName(), type, shape};
  state_of_[state.name] = states_.size();
  states_.push_back({state});
  return state;
}

void Writer::SetNext(const Fact& state, const Fact& next) {
  if (next.shape != state.shape) Decline("has a state whose shape changes from step to step");
  states_[state_of_.at(state.name)].next = next.name;
}

bool Writer::BeginAlike(const std::string& a, const std::string& b, Pairs& pending) const {
  if (state_of_.contains(a) && state_of_.contains(b)) {
    const State &one = states_[state_of_.at(a)], &other = states_[state_of_.at(b)];
    pending.emplace(one.next, other.next);
    return one.input.type == other.input.type && one.input.shape == other.input.shape;
  }
  if (!node_of_.contains(a) || !node_of_.contains(b)) return false;
  const Written &one = nodes_[node_of_.at(a)], &other = nodes_[node_of_.at(b)];
  const auto place = [](const Node& node, const std::string& name) {
    return std::ranges::find(node.output(), name) - node.output().begin();
  };
  for (const auto& [first, second] : std::views::zip(one.reads, other.reads))
    pending.emplace(first, second);
  return one.reads.size() == other.reads.size() && place(one.node, a) == place(other.node, b) &&
         WithoutNames(one.node) == WithoutNames(other.node);
}

bool Writer::AreAlike(const std::string& a, const std::string& b) const {
  Pairs pending = {{a, b}}, assumed;
  while (!pending.empty()) {
    const auto pair = pending.extract(pending.begin()).value();
    if (pair.first == pair.second || !assumed.insert(pair).second) continue;
    if (assumed.size() > kMostNodes || !BeginAlike(pair.first, pair.second, pending)) return false;
  }
  return true;
}

Writer::Needs Writer::NeedsOf(std::vector<std::string> values) const {
  Needs needs;
  while (!values.empty()) {
    const std::string name = std::move(values.back());
    values.pop_back();
    if (state_of_.contains(name) && needs.states.insert(state_of_.at(name)).second)
      values.push_back(states_[state_of_.at(name)].next);
    if (node_of_.contains(name) && needs.nodes.insert(node_of_.at(name)).second)
      std::ranges::copy(nodes_[node_of_.at(name)].reads, std::back_inserter(values));
  }
  return needs;
}

std::vector<Writer::State> Writer::StatesFor(std::vector<std::string> values) const {
  std::vector<State> states;
  for (const size_t index : NeedsOf(std::move(values)).states) states.push_back(states_[index]);
  return states;
}

void Writer::Finish(std::vector<std::string> values, Graph& graph) && {
  for (const size_t index : NeedsOf(std::move(values)).nodes)
    *graph.add_node() = std::move(nodes_[index].node);
}

}  // namespace rondo::onnx::causal

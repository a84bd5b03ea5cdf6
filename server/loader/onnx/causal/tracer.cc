#include "server/loader/onnx/causal/tracer.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "server/loader/onnx/causal/windows.h"
#include "server/loader/onnx/file.h"

namespace rondo::onnx::causal {
namespace {

// Functions of this domain mark a value for training, so their calls stay in the step.
constexpr std::string_view kOwnDomain = "rondo";

std::vector<std::string> OutputsOf(const Graph& graph) {
  return graph.output() | std::views::transform(&Value::name) | std::ranges::to<std::vector>();
}

int64_t OpsetOf(const google::protobuf::RepeatedPtrField<Model::OperatorSet>& sets,
                int64_t absent) {
  const auto found = std::ranges::find_if(sets, [](const auto& set) { return IsStandard(set); });
  return found == sets.end() ? absent : found->version();
}

Fact OfInitializer(const Tensor& tensor) {
  Fact fact{Fixed(), tensor.name(), TypeOf(tensor.data_type()).value_or(DType::kOpaque),
            Shape(tensor.dims().begin(), tensor.dims().end())};
  if (Elements(fact.shape) <= kMostElements) fact.constant = std::make_shared<Tensor>(tensor);
  fact.zero = fact.shape.empty() && IsAllZeros(tensor);  // Any other may be a weight.
  return fact;
}

template <typename Kind>
const Kind* FindKind(const Operation& op) {
  for (const Fact& input : op.inputs) {
    if (input.as<Kind>()) return input.as<Kind>();
  }
  for (const Fact& captured : op.captures | std::views::values) {
    if (captured.as<Kind>()) return captured.as<Kind>();
  }
  return nullptr;
}

bool ReadsOnlyShape(const Node& node) {
  return IsStandard(node) && IsAmong(node.op_type(), "Shape Size");
}

Fact ShapeOf(Operation& op) {
  const Fact& x = op.input();
  const auto clamped = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + x.rank() : axis, 0, x.rank());
  };
  Sizes sizes;
  for (int64_t axis = clamped(op.Int("start", 0)); axis < clamped(op.Int("end", x.rank())); ++axis)
    sizes.push_back(x.SizeOf(axis));
  Fact shape = op.writer.OfSizes(sizes, DType::kI64, {std::ssize(sizes)});
  if (op.node.op_type() == "Shape") return shape;
  op.node.set_op_type("ReduceProd");
  SetAttribute(op.node, "keepdims", 0);
  op.inputs = {shape};
  return shape.as<Sizes>() ? ApplyRule(op)[0] : op.writer.Apply(op.node, op.inputs);
}

bool GivesZeros(const Node& node, const Facts& inputs) {
  if (!IsStandard(node) || inputs.empty()) return false;
  if (node.op_type() == "Concat") return std::ranges::all_of(inputs, &Fact::zero);
  if (node.op_type() != "ConstantOfShape")
    return (OnlyMoves(node) || node.op_type() == "CastLike") && inputs[0].zero;
  const Attribute* value = FindAttribute(node, "value");
  return value == nullptr || IsAllZeros(value->t());
}

}  // namespace

const Fact& Tracer::Scope::Find(const std::string& name) const {
  static const Fact absent;
  if (name.empty()) return absent;
  if (const auto found = facts.find(name); found != facts.end()) return found->second;
  if (outer == nullptr) Decline("reads a value that nothing defines");
  return outer->Find(name);
}

Tracer::Tracer(const Model& file, Writer& writer)
    : file_(file), writer_(writer), opset_(OpsetOf(file.opset_import(), 0)) {}

Facts Tracer::Trace(std::span<const Fact> inputs) {
  Scope scope{.is_main = true};
  for (const Tensor& tensor : file_.graph().initializer())
    scope.facts[tensor.name()] = OfInitializer(tensor);
  for (const Fact& input : inputs) scope.facts[input.name] = input;
  return Run(file_.graph().node(), scope, OutputsOf(file_.graph()));
}

Facts Tracer::Run(const Nodes& nodes, Scope& scope, std::span<const std::string> outputs) {
  for (const Node* node : InOrder(nodes, outputs)) {
    Facts facts;
    const auto refuse = [&](const Error& error) {
      facts.assign(node->output_size(), {Refused{error}});
    };
    try {
      facts = Run(*node, scope);
    } catch (const Blamed& blamed) {
      refuse(blamed.error);
    } catch (const graph::BuildError& thrown) {
      writer_.set_origin(*node);
      refuse(Fail(thrown.error.code, "{} {}", writer_.origin(), thrown.error.message).error());
    }
    for (auto [name, fact] : std::views::zip(node->output(), facts))
      scope.facts[name] = std::move(fact);
  }
  Facts facts;
  for (const std::string& name : outputs) facts.push_back(scope.Find(name));
  return facts;
}

Facts Tracer::Run(const Node& node, const Scope& scope) {
  writer_.set_origin(node);
  if (IsStandard(node) && node.op_type() == "If") return If(node, scope);
  if (const Attribute* value = FindAttribute(node, "value");
      value != nullptr && IsStandard(node) && node.op_type() == "Constant") {
    // It may be a weight, whose gradient goes by that name.
    return {writer_.Constant(value->t(), scope.is_main ? node.output(0) : "")};
  }
  Operation op{writer_, node, opset_};
  for (const std::string& name : node.input()) op.inputs.push_back(scope.Find(name));
  for (const std::string& name : CapturesOf(node)) op.captures[name] = scope.Find(name);
  for (const Function& function : file_.functions()) {
    if (function.domain() == node.domain() && function.name() == node.op_type() &&
        function.overload() == node.overload()) {
      return Call(function, op);
    }
  }
  if (const auto* refused = FindKind<Refused>(op)) throw Blamed{refused->error};
  if (node.op_type() == "Identity") return {op.input()};
  const Facts inputs = op.inputs;
  Facts outputs = Apply(op);
  PassOn(node, inputs, op.first_states, outputs);
  for (const Fact& captured : op.captures | std::views::values) {
    if (const auto* fixed = captured.as<Fixed>()) read_.insert(fixed->input);
  }
  return outputs;
}

Facts Tracer::Apply(Operation& op) {
  if (ReadsOnlyShape(op.node)) return {ShapeOf(op)};
  if (op.node.op_type() == "CastLike") {
    op.node.set_op_type("Cast");
    SetAttribute(op.node, "to", NumberOf(op.input(1).type));
    op.inputs.resize(1);
  }
  if (FindKind<Steps>(op) || FindKind<Sizes>(op)) return ApplyRule(op);
  Facts outputs = writer_.Add(op.node, op.inputs, op.captures);
  for (Fact& output : outputs) {
    if (const auto* last = FindKind<Last>(op)) output.kind = Last{last->origin};
    if (op.node.op_type() == "Constant")
      output.zero = output.constant && IsAllZeros(*output.constant);
  }
  return outputs;
}

void Tracer::PassOn(const Node& node, const Facts& inputs, const std::set<size_t>& first_states,
                    Facts& outputs) {
  if (ReadsOnlyShape(node) || inputs.empty()) return;
  const auto is_setting = [](const Fact& input) { return input.constant || !input.given(); };
  const auto is_state = [](const Fact& input) {
    return input.as<Last>() != nullptr && input.as<Last>()->is_state;
  };
  const bool joins = node.op_type() == "Concat";
  const bool moves =
      OnlyMoves(node) && !joins && std::ranges::all_of(inputs | std::views::drop(1), is_setting);
  for (size_t index = moves ? 1 : 0; index < inputs.size(); ++index) {
    if (const auto* fixed = inputs[index].as<Fixed>())
      (first_states.contains(index) ? first_states_ : read_).insert(fixed->input);
  }
  for (Fact& output : outputs) {
    output.zero = GivesZeros(node, inputs);
    if (moves && output.as<Fixed>() && inputs[0].as<Fixed>()) output.kind = inputs[0].kind;
    if (output.as<Last>() &&
        (joins ? std::ranges::all_of(inputs, is_state) : moves && is_state(inputs[0])))
      output.kind = inputs[0].kind;
  }
}

Facts Tracer::Call(const Function& function, Operation& op) {
  Scope scope;
  for (int index = 0; index < function.input_size(); ++index)
    scope.facts[function.input(index)] = op.input(index);
  const std::vector<std::string> names(function.output().begin(), function.output().end());
  Facts outputs = Run(BodyOf(function, op.node), scope, names);
  const bool is_identity = outputs.size() == 1 && outputs[0].name == op.input().name;
  if (!is_identity && OpsetOf(function.opset_import(), opset_) != opset_)
    Decline("calls a function of another opset");
  if (is_identity && op.node.domain() == kOwnDomain && !outputs[0].name.empty()) {
    writer_.set_origin(op.node);
    outputs[0].name = writer_.Apply(op.node, op.inputs).name;
  }
  return outputs;
}

Facts Tracer::Branch(const Node& node, std::string_view name, const Scope& scope) {
  const Attribute* branch = FindAttribute(node, name);
  if (branch == nullptr) Decline("has no {}", name);
  Scope inner{&scope};
  for (const Tensor& tensor : branch->g().initializer()) {
    Fact& fact = inner.facts[tensor.name()] = writer_.Constant(tensor);
    fact.zero = OfInitializer(tensor).zero;
  }
  return Run(branch->g().node(), inner, OutputsOf(branch->g()));
}

Facts Tracer::If(const Node& node, const Scope& scope) {
  const Fact& condition = scope.Find(node.input().empty() ? "" : node.input(0));
  if (condition.constant && Elements(condition.shape) == 1)
    return Branch(node, condition.ToIntegers()[0] != 0 ? "then_branch" : "else_branch", scope);
  Facts outputs = Branch(node, "then_branch", scope);
  for (auto [one, other] : std::views::zip(outputs, Branch(node, "else_branch", scope))) {
    if (one.as<Refused>()) continue;
    if (other.as<Refused>()) {
      one = other;
    } else if (one.kind != other.kind || !writer_.AreAlike(one.name, other.name)) {
      writer_.set_origin(node);
      one = {Refused{Fail(Code::kFailedPrecondition,
                          "{} chooses between different branches by the number of steps",
                          writer_.origin())
                         .error()}};
    }
  }
  return outputs;
}

}  // namespace rondo::onnx::causal

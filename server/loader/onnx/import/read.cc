// From a file's messages to a program.
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/import/program.h"
#include "server/loader/onnx/import/rule.h"

namespace rondo::onnx::lowering {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<Node>;
using OperatorSets = google::protobuf::RepeatedPtrField<Model::OperatorSet>;
using NamedAttributes = std::map<std::string_view, const Attribute*>;

// Of subgraphs and calls of functions, together.
constexpr int kMaxDepth = 32;
// Of the names, attributes and nodes that are read, which functions can multiply.
constexpr int64_t kMaxEntries = 1 << 22;
constexpr int64_t kEntriesPerNode = 8;
// So many bytes of a name count as another entry.
constexpr int64_t kBytesPerEntry = 256;

// The names that a graph or a function's body can see.
struct Scope {
  const Scope* outer = nullptr;
  int depth = 0;
  int64_t opset = 0;
  const NamedAttributes* arguments = nullptr;  // Within a function.
  bool in_loop = false;
  std::map<std::string_view, ValueId> names;
};

// One entry of Rule::attributes.
struct AttributeForm {
  std::string_view name, kind, choices;
};

std::vector<AttributeForm> FormsOf(const Rule& rule) {
  std::vector<AttributeForm> forms;
  for (const std::string_view entry : absl::StrSplit(rule.attributes, ' ', absl::SkipEmpty())) {
    const size_t end = std::min(entry.find_first_of(":="), entry.size());
    AttributeForm& form = forms.emplace_back(entry.substr(0, end));
    if (end < entry.size()) (entry[end] == ':' ? form.kind : form.choices) = entry.substr(end + 1);
  }
  return forms;
}

void CheckChoice(const AttributeForm& form, std::string_view text) {
  for (const std::string_view choice : absl::StrSplit(form.choices, '|')) {
    if (text.empty() || text == choice) return;
    // Exporters spell the activations of a recurrent node in any case.
    if (form.name == "activations" && absl::EqualsIgnoreCase(text, choice)) return;
  }
  Decline("its {} is {}, and the engine has only {}", form.name, Quoted(text), form.choices);
}

int64_t OpsetOf(const OperatorSets& sets, int64_t absent) {
  for (const Model::OperatorSet& set : sets) {
    if (IsStandard(set)) return set.version();
  }
  return absent;
}

std::string OriginOf(const Node& node) {
  const bool unnamed = node.name().empty() && node.output_size() > 0;
  const bool known = IsStandard(node) && FindRule(node.op_type(), kNewestOpset) != nullptr;
  return (known ? node.op_type() : Quoted(node.op_type())) + " node " +
         Quoted(unnamed ? node.output(0) : node.name());
}

class Reader {
 public:
  Reader(const Model& file, Program& program) : file_(file), program_(program) {
    for (const Function& function : file.functions()) {
      functions_[{function.domain(), function.name(), function.overload()}] = &function;
    }
  }

  void ReadMain() {
    program_.main = ReadGraph(file_.graph(), {.opset = OpsetOf(file_.opset_import(), 0)});
    for (const Value& output : file_.graph().output()) {
      if (output.has_type() && !output.type().has_tensor_type()) DeclinePort("output", output);
      if (const int32_t number = output.type().tensor_type().elem_type(); number != 0) {
        Naming("output " + Quoted(output.name()), [&] { ElementType(number); });
      }
      program_.output_names.push_back(output.name());
    }
  }

 private:
  [[noreturn]] static void DeclinePort(std::string_view side, const Value& port) {
    Decline("{} {}: the engine has no ports of any type but tensors", side, Quoted(port.name()));
  }

  void Count(int64_t entries) {
    entries_ += entries;
    if (entries_ <= kMaxEntries) return;
    Decline("with its functions inlined, the file has too many nodes for the engine");
  }

  void CountName(std::string_view name) { Count(1 + std::ssize(name) / kBytesPerEntry); }

  ValueId Define(Scope& scope, std::string_view name) {
    CountName(name);
    if (name.empty()) return kAbsent;
    if (!scope.names.emplace(name, program_.values).second) {
      Reject("the value {} is defined twice", Quoted(name));
    }
    return program_.values++;
  }

  ValueId Find(const Scope& scope, std::string_view name) {
    CountName(name);
    if (name.empty()) return kAbsent;
    for (const Scope* at = &scope; at != nullptr; at = at->outer) {
      if (const auto found = at->names.find(name); found != at->names.end()) return found->second;
    }
    Reject("nothing defines the value {}", Quoted(name));
  }

  // Converts each message once, however often its function is called.
  template <typename Read>
  void SetLiteral(ValueId id, const void* message, const Read& read) {
    if (!converted_.contains(message)) converted_[message] = read();
    if (id != kAbsent) program_.literals[id] = converted_[message];
  }

  void NameLiteral(const Scope& scope, const std::string& name, ValueId id) {
    if (scope.arguments == nullptr && id != kAbsent) program_.literal_names.emplace(name, id);
  }

  void ReadInputs(const Graph& graph, Scope& scope, Block& block) {
    for (const Value& input : graph.input()) {
      const auto found = scope.names.find(input.name());
      if (found != scope.names.end() && program_.literals.contains(found->second)) continue;
      if (input.name().empty()) Reject("an input has no name");
      block.inputs.push_back(Define(scope, input.name()));
      block.input_ranks.push_back(input.type().tensor_type().shape().dim_size());
      if (scope.depth > 0) continue;
      if (!input.type().has_tensor_type()) DeclinePort("input", input);
      Naming("input " + Quoted(input.name()), [&] {
        program_.inputs.push_back(
            {input.name(), ElementType(input.type().tensor_type().elem_type())});
      });
    }
  }

  Block ReadGraph(const Graph& graph, Scope scope) {
    if (graph.sparse_initializer_size() > 0) Decline("the engine has no tensors of sparse type");
    Block block;
    for (const Tensor& tensor : graph.initializer()) {
      Naming("initializer " + Quoted(tensor.name()), [&] {
        const ValueId id = Define(scope, tensor.name());
        SetLiteral(id, &tensor, [&] { return ReadLiteral(tensor); });
        NameLiteral(scope, tensor.name(), id);
      });
    }
    ReadInputs(graph, scope, block);
    if (scope.depth == 0 && program_.for_gradients) key_ = block.inputs.back();
    ReadNodes(graph.node(), scope, block);
    for (const Value& output : graph.output()) block.outputs.push_back(Find(scope, output.name()));
    return block;
  }

  // All outputs are defined first, because nodes may be out of order.
  void ReadNodes(const Nodes& nodes, Scope& scope, Block& block) {
    if (scope.depth > kMaxDepth) Reject("its graphs and functions are over {} deep", kMaxDepth);
    for (const Node& node : nodes) {
      Count(kEntriesPerNode);
      for (const std::string& name : node.output()) Define(scope, name);
    }
    for (const Node& node : nodes) {
      Step step{.origin = OriginOf(node), .opset = scope.opset};
      Naming(std::string(step.origin), [&] { ReadNode(node, scope, std::move(step), block); });
    }
  }

  NamedAttributes AttributesOf(const Node& node, const Scope& scope) {
    NamedAttributes all;
    for (const Attribute& attribute : node.attribute()) {
      CountName(attribute.name());
      CountName(attribute.ref_attr_name());
      if (attribute.ref_attr_name().empty()) {
        all[attribute.name()] = &attribute;
      } else if (scope.arguments == nullptr) {
        Reject("its attribute {} refers to a function's, outside any", Quoted(attribute.name()));
      } else if (scope.arguments->contains(attribute.ref_attr_name())) {
        all[attribute.name()] = scope.arguments->at(attribute.ref_attr_name());
      }
    }
    return all;
  }

  void ReadNode(const Node& node, const Scope& scope, Step step, Block& block) {
    for (const std::string& name : node.input()) step.inputs.push_back(Find(scope, name));
    for (const std::string& name : node.output()) step.outputs.push_back(Find(scope, name));
    NamedAttributes attributes = AttributesOf(node, scope);
    for (const auto* name : {&node.domain(), &node.op_type(), &node.overload()}) CountName(*name);
    if (program_.for_gradients && !step.outputs.empty()) step.rule = FindTrainingRule(node);
    if (step.rule != nullptr)
      return ReadTrainingNode(std::move(attributes), scope, std::move(step), block);
    const auto function = functions_.find({node.domain(), node.op_type(), node.overload()});
    if (function != functions_.end()) {
      return Inline(*function->second, step, std::move(attributes), scope, block);
    }
    if (!IsStandard(node))
      Decline("the engine has no operators of domain {}", Quoted(node.domain()));
    if (scope.opset == 0) Reject("the file names no opset");
    if (scope.opset > kNewestOpset) {
      Decline("its opset is {}, and the newest that the engine knows is {}", scope.opset,
              kNewestOpset);
    }
    if (step.outputs.empty()) Reject("it has no outputs");
    if (node.op_type() == "Identity") return Alias(step.outputs[0], step.input(0));
    if (node.op_type() == "Constant") {
      if (attributes.size() != 1) Reject("it needs exactly one attribute");
      const auto [name, value] = *attributes.begin();
      NameLiteral(scope, node.output(0), step.outputs[0]);
      return SetLiteral(step.outputs[0], value, [&] { return ReadConstant(name, *value); });
    }
    step.rule = FindRule(node.op_type(), scope.opset);
    if (step.rule == nullptr) Decline("the engine does not have this operator");
    ReadAttributes(std::move(attributes), scope, step);
    block.steps.push_back(std::move(step));
  }

  void ReadTrainingNode(NamedAttributes attributes, const Scope& scope, Step step, Block& block) {
    if (step.rule->shape_only != 0) {
      if (scope.in_loop) Decline("the engine has no random numbers within a loop");
      step.inputs = {step.input(0), key_};
    }
    ReadAttributes(std::move(attributes), scope, step);
    block.steps.push_back(std::move(step));
  }

  void ReadAttributes(NamedAttributes given, const Scope& scope, Step& step) {
    for (const AttributeForm& form : FormsOf(*step.rule)) {
      const auto found = given.extract(form.name);
      if (!found && form.kind == "graph") Reject("it needs the attribute {}", form.name);
      if (!found) continue;
      const Attribute& value = *found.mapped();
      step.attributes.Add(form.name, value);
      if (form.kind == "type") {
        ElementType(value.i());
      } else if (form.kind == "graph") {
        const bool in_loop = scope.in_loop || step.rule->name != "If";
        step.blocks.push_back(
            ReadGraph(value.g(), {&scope, scope.depth + 1, scope.opset, scope.arguments, in_loop}));
      } else if (form.kind == "tensor") {
        step.inputs.push_back(program_.values++);
        SetLiteral(step.inputs.back(), &value, [&] { return ReadLiteral(value.t()); });
      } else if (!form.choices.empty()) {
        Count(value.strings_size());
        CheckChoice(form, value.s());
        for (const std::string& text : value.strings()) CheckChoice(form, text);
      }
    }
    if (!given.empty())
      Decline("the engine does not know its attribute {}", Quoted(given.begin()->first));
  }

  void Alias(ValueId from, ValueId to) {
    if (from != kAbsent) program_.aliases[from] = to;
  }

  void Inline(const Function& function, const Step& call, NamedAttributes arguments,
              const Scope& caller, Block& block) {
    if (std::ssize(call.inputs) > function.input_size() ||
        std::ssize(call.outputs) > function.output_size()) {
      Reject("it has more inputs or outputs than its function");
    }
    for (const Attribute& preset : function.attribute_proto()) {
      CountName(preset.name());
      arguments.emplace(preset.name(), &preset);
    }
    Count(function.opset_import_size());
    Scope scope{nullptr, caller.depth + 1, OpsetOf(function.opset_import(), caller.opset),
                &arguments, caller.in_loop};
    for (int index = 0; index < function.input_size(); ++index) {
      Alias(Define(scope, function.input(index)), call.input(index));
    }
    ReadNodes(function.node(), scope, block);
    for (int index = 0; index < std::ssize(call.outputs); ++index) {
      Alias(call.outputs[index], Find(scope, function.output(index)));
    }
  }

  const Model& file_;
  Program& program_;
  std::map<std::tuple<std::string_view, std::string_view, std::string_view>, const Function*>
      functions_;
  std::map<const void*, Literal> converted_;
  int64_t entries_ = 0;
  ValueId key_ = kAbsent;
};

}  // namespace

Program ReadProgram(const std::shared_ptr<Model>& file, bool for_gradients) {
  Program program{.for_gradients = for_gradients, .file = file};
  Reader(*file, program).ReadMain();
  std::ignore = ForEach<Tensor>(*file, [](Tensor& tensor) {
    Tensor().Swap(&tensor);
    return Status();
  });
  return program;
}

}  // namespace rondo::onnx::lowering

// An ONNX file with its names resolved, its functions inlined and its nodes in order.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "graph/builder.h"

namespace rondo::onnx {
class Attribute;
class Model;
class Tensor;
}  // namespace rondo::onnx

namespace rondo::onnx::lowering {

// Everything in this namespace fails by throwing graph::BuildError, as these two do.

// The file is malformed, or the shapes do not fit it.
template <typename... Args>
[[noreturn]] void Reject(std::format_string<const Args&...> format, const Args&... args) {
  graph::Throw(Code::kInvalidArgument, format, args...);
}

// The file may be sound, but the engine cannot take it.
template <typename... Args>
[[noreturn]] void Decline(std::format_string<const Args&...> format, const Args&... args) {
  graph::Throw(Code::kUnimplemented, format, args...);
}

// Puts `origin` in front of the message of what `work` throws.
template <typename Work>
void Naming(std::string_view origin, const Work& work) try {
  work();
} catch (graph::BuildError& thrown) {
  thrown.error.message = Format("{}: {}", origin, thrown.error.message);
  throw;
}

// Numbers the values of the whole file, those of its subgraphs too.
using ValueId = int32_t;

// An optional input or output that is left out.
inline constexpr ValueId kAbsent = 0;

// An initializer, or the value of a Constant node.
struct Literal {
  DType type = DType::kF32;
  Shape shape;
  std::shared_ptr<const graph::Constant::Values> values;
};

// Those of one node. Each getter takes what to give where the node has none of that name.
class Attributes {
 public:
  void Add(std::string_view name, const Attribute& value) { all_.emplace_back(name, &value); }

  const Attribute* Find(std::string_view name) const;
  bool Has(std::string_view name) const { return Find(name) != nullptr; }
  int64_t Int(std::string_view name) const;  // Of one that is required.
  int64_t Int(std::string_view name, int64_t absent) const;
  float Float(std::string_view name, float absent) const;
  std::string_view Text(std::string_view name, std::string_view absent) const;
  std::vector<int64_t> Ints(std::string_view name, std::vector<int64_t> absent = {}) const;
  std::vector<float> Floats(std::string_view name) const;
  std::vector<std::string_view> Texts(std::string_view name) const;
  DType Element(std::string_view name, DType absent) const;
  // How many numbers and characters they hold in lists and texts.
  int64_t Entries() const;

 private:
  std::vector<std::pair<std::string_view, const Attribute*>> all_;
};

struct Rule;
struct Step;

// A graph or a subgraph.
struct Block {
  std::vector<ValueId> inputs, outputs;
  std::vector<int> input_ranks;  // As declared, or zero.
  std::vector<Step> steps;
};

// A node.
struct Step {
  ValueId input(size_t index) const { return index < inputs.size() ? inputs[index] : kAbsent; }
  // The inputs and captured values whose elements it reads, and not only their shapes or types.
  std::vector<ValueId> Reads() const;

  const Rule* rule = nullptr;
  std::string origin;  // Its operator and its name.
  int64_t opset = 0;
  std::vector<ValueId> inputs, outputs;
  Attributes attributes;
  std::vector<Block> blocks;      // In the order in which its rule lists them.
  std::vector<ValueId> captured;  // What those take from the graphs around them.
};

struct Program {
  // Whether gradients are to be taken of it. Its last input is then the key of its random numbers.
  bool for_gradients = false;
  std::shared_ptr<const Model> file;  // Holds the attributes. Its tensors are empty.
  std::vector<graph::Port> inputs;    // Without shapes.
  std::vector<std::string> output_names;
  Block main;
  ValueId values = 1;
  std::map<ValueId, Literal> literals;
  std::multimap<std::string, ValueId> literal_names;  // Of those outside any function.
  std::map<ValueId, ValueId> aliases;  // From the output of each Identity to its input.
  // For each value, whether it depends on an input's elements. All others become constants.
  std::vector<bool> is_data;
  // For each value, whether a shape, a branch or a count of passes follows from its elements.
  std::vector<bool> sets_shape;
};

// The three stages of opening a file, in their order.

// Resolves names, finds each node's rule, inlines functions and converts constants.
Program ReadProgram(const std::shared_ptr<Model>& file, bool for_gradients);
// Sees through aliases, sorts the steps, drops those that no output needs, and fills `captured`.
void OrderSteps(Program& program);
// Fills `is_data` and `sets_shape`, and declines a file where a value is both.
void TraceData(Program& program);

// Declines all types that back ends cannot hold.
DType ElementType(int64_t number);
// One of type f64 keeps that type, and has its values rounded to f32.
Literal ReadLiteral(const Tensor& tensor);
// From the one attribute of a Constant node.
Literal ReadConstant(std::string_view name, const Attribute& value);

}  // namespace rondo::onnx::lowering

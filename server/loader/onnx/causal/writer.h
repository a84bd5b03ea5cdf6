// Writes the nodes and the states of one step.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/loader/onnx/causal/fact.h"

namespace rondo::onnx::causal {

Node NodeOf(std::string_view op);
void SetAttribute(Node& node, std::string_view name, int64_t value);
void SetAttribute(Node& node, std::string_view name, std::span<const int64_t> values);
void RemoveAttribute(Node& node, std::string_view name);

// What the file's inner graphs take from around them, by the names that they use for it.
using Captures = std::map<std::string, Fact>;

// The facts that it gives are Fixed, with the types and shapes that the importer finds for the
// node. The file outlives it.
class Writer {
 public:
  // It is zero before the first step.
  struct State {
    Fact input;
    std::string next;
  };

  Writer(const Model& file, int64_t memory_bytes) : file_(file), memory_bytes_(memory_bytes) {}

  // The nodes that follow stand for this one of the file.
  void set_origin(const Node& node);
  const std::string& origin() const { return origin_; }

  // Gives a fact for each output of the node, which has one at least.
  std::vector<Fact> Add(Node node, std::span<const Fact> inputs, const Captures& captures = {});
  Fact Apply(const Node& node, const std::vector<Fact>& inputs) { return Add(node, inputs)[0]; }
  Fact Apply(std::string_view op, const std::vector<Fact>& inputs) {
    return Apply(NodeOf(op), inputs);
  }

  // It gets a new name unless it has one of the file's.
  Fact Constant(const Tensor& tensor, const std::string& name = "");
  Fact Integers(std::span<const int64_t> values);
  Fact Number(DType type, double value);
  // A constant where none of them is open.
  Fact OfSizes(Sizes sizes, DType type, const Shape& shape);

  Fact Reshape(const Fact& x, const Shape& shape);
  Fact Expand(const Fact& x, const Shape& shape);
  Fact Slice(const Fact& x, int64_t axis, int64_t first, int64_t count);
  Fact Concat(const std::vector<Fact>& parts, int64_t axis);

  Fact AddState(DType type, const Shape& shape);
  void SetNext(const Fact& state, const Fact& next);
  // Those that HasHadSteps has made, by its count.
  std::map<int64_t, Fact>& step_flags() { return step_flags_; }

  // Whether the two are computed in the same way from the same inputs.
  bool AreAlike(const std::string& a, const std::string& b) const;

  // The states that those values need.
  std::vector<State> StatesFor(std::vector<std::string> values) const;
  // Gives the graph the nodes that they need.
  void Finish(std::vector<std::string> values, Graph& graph) &&;

 private:
  using Pairs = std::set<std::pair<std::string, std::string>>;

  struct Written {
    Node node;
    std::vector<std::string> reads;
  };

  struct Needs {
    std::set<size_t> nodes, states;
  };

  Needs NeedsOf(std::vector<std::string> values) const;
  std::string NewName();
  void Write(Node node, std::vector<std::string> reads);
  graph::Graph Import(const Node& node, const std::map<std::string, const Fact*>& reads) const;
  // Adds the pairs that need to be alike too.
  bool BeginAlike(const std::string& a, const std::string& b, Pairs& pending) const;

  const Model& file_;
  const int64_t memory_bytes_;
  std::string origin_, origin_name_;
  int64_t names_ = 0;
  std::vector<Written> nodes_;
  std::vector<State> states_;
  std::map<std::string, size_t> node_of_, state_of_;  // By the name of a value.
  std::map<int64_t, Fact> step_flags_;
};

}  // namespace rondo::onnx::causal

// Makes a graph out of operations on tensors, as NumPy has them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/result.h"
#include "graph/graph.h"

namespace rondo::graph {

// A tensor of the builder that made it.
struct Value {
  Shape shape() const { return view.shape(); }
  int64_t rank() const { return std::ssize(view.axes); }
  int64_t size() const { return view.size(); }
  int64_t size(int64_t axis) const { return view.axes.at(axis).size(); }

  View view;
  Type type = Type::kFloat;
  int32_t depth = 0;  // How many loops lie around its node.
};

// What a builder throws: kInvalidArgument for shapes that do not fit or a fault among constants,
// and kResourceExhausted past a limit. `Catching` turns it into a result.
struct BuildError {
  Error error;
};

template <typename... Args>
[[noreturn]] void Throw(Code code, std::format_string<const Args&...> format, const Args&... args) {
  throw BuildError{Fail(code, format, args...).error()};
}

template <typename Build>
auto Catching(const Build& build) -> Result<decltype(build())> try {
  return build();
} catch (BuildError& thrown) {
  return std::unexpected(std::move(thrown.error));
}

// The shape with an axis for each mode of the first layout, split further where another has two
// modes there. The layouts have one size.
Shape CommonModes(std::span<const Layout> layouts);

// What depends on constants alone is computed at once, and is a constant too. What does not change
// from pass to pass is put outside its loop. Changes of layout seldom add a node. Axes count from
// zero and are never negative, and any size may be zero. Not thread-safe.
class Builder {
 public:
  struct Limits {
    int64_t nodes = 1 << 20;
    int64_t elements = int64_t{1} << 30;  // Of one node, and of one view's axis.
    // Of all that is computed at once: the bytes, and the operations.
    int64_t folded_bytes = int64_t{1} << 30;
    int64_t folded_work = int64_t{1} << 30;
  };

  Builder();
  explicit Builder(Limits limits);

  // The nodes that follow come from this.
  void set_origin(std::string origin) { origin_ = std::move(origin); }

  Value AddInput(Port port);
  // The value has the port's Type. It gives the port its shape.
  void AddOutput(std::string name, DType type, const Value& value);
  // Without the nodes that no output needs.
  Graph Finish() &&;

  // Constants.
  Value Floats(const Shape& shape, std::vector<float> values);
  Value Integers(const Shape& shape, std::vector<int64_t> values);
  Value Shared(const Shape& shape, Type type, std::shared_ptr<const Constant::Values> values);
  Value Float(double value) { return Floats({}, {static_cast<float>(value)}); }
  Value Integer(int64_t value) { return Integers({}, {value}); }
  bool IsConstant(const Value& value) const;
  // The elements of a constant of that type.
  std::vector<float> ReadFloats(const Value& value);
  std::vector<int64_t> ReadIntegers(const Value& value);

  // Changes of layout.
  Value Reshape(const Value& x, const Shape& shape);
  Value Transpose(const Value& x, std::span<const int64_t> order);
  Value Broadcast(const Value& x, const Shape& shape);
  Value Slice(const Value& x, int64_t axis, int64_t first, int64_t count, int64_t step = 1);
  // Replaces an axis by two, [count, taps], where (i, j) is its element i * stride + j * dilation.
  Value Windows(const Value& x, int64_t axis, int64_t count, int64_t stride, int64_t taps,
                int64_t dilation);
  Value Concat(std::span<const Value> parts, int64_t axis);
  // Replaces an axis by those of `indices`, as numpy.take. An index outside it is a fault.
  Value Take(const Value& x, int64_t axis, const Value& indices);

  // The operands are broadcast against each other.
  Value Apply(Op op, std::span<const Value> operands);
  template <std::same_as<Value>... Values>
  Value Apply(Op op, const Values&... operands) {
    return Apply(op, std::vector<Value>{operands...});
  }
  // Those axes stay, with size 1. Not for kDot. Only a sum or a product may have no terms.
  Value Reduce(Reduction reduction, const Value& x, std::span<const int64_t> axes);
  // The sum of a * b over those axes, which stay with size 1. The two have the same rank, and are
  // broadcast against each other. Every matrix product and convolution is this, on some views.
  Value Contract(const Value& a, const Value& b, std::span<const int64_t> axes);

  // These give y, the last h and any last c, with the axes that Recurrence has for them.
  std::vector<Value> Recur(Recurrence layer, const Value& x, std::span<const Value> state);
  std::vector<Value> Recur(const LayerSpec& spec, const Value& x, std::span<const Value> state,
                           std::span<const Value> weights);
  // From the gradients at the results of the latter, whose y that is, to those at its operands.
  std::vector<Value> RecurBackward(const Value& y, std::span<const Value> gradients,
                                   bool of_weights);

  // Takes the carried values and a slice of each scanned one, without its first axis. Gives the
  // next carried values, in the same shapes, and then what is to be stacked. It is called once,
  // and may use any value from outside.
  using Body = std::function<std::vector<Value>(std::span<const Value> carried,
                                                std::span<const Value> slices)>;
  // Gives the last carried values, and then the stacks, which have `count` as their first axis.
  std::vector<Value> Repeat(int64_t count, std::span<const Value> carried,
                            std::span<const Value> scanned, const Body& body);

  // The same, for operands [count, size], of which those that stay the same are not scanned. The
  // body takes the carried values and then a row of each operand.
  std::vector<Value> RepeatRows(
      int64_t count, std::span<const Value> carried, std::span<const Value> operands,
      const std::function<std::vector<Value>(std::span<const Value>)>& body);

  // Gives what is to stand for the value or the results of a node with those operands, or nothing
  // to keep it as it is.
  using Rule = std::function<std::vector<Value>(const Node&, std::span<const Value> operands)>;
  // Another graph's outputs, for those inputs. Its states are ordinary inputs and outputs here.
  std::vector<Value> Call(const Graph& graph, std::span<const Value> inputs, const Rule& rule = {});
  // The value or the results of one of its nodes, given those of the nodes before it.
  std::vector<Value> CallNode(const Node& node, std::span<const std::vector<Value>> earlier,
                              std::span<const Value> inputs, const Rule& rule = {});

  // For passes: a node as it is, with operands that have the axes which its kind asks for.
  Value Add(Node::Kind kind, Type type, int64_t size, std::span<const Value> operands);
  // With its elements in row-major order, in a node of its own.
  Value Copy(const Value& x);
  // The elements of `x` that a view would show of a node with the same values.
  Value Select(const Value& x, const View& view);
  const Node& NodeOf(const Value& value) const;

  using Order = std::vector<int64_t>;
  // The axes of tensors of one rank, from the outermost in memory to the innermost.
  static Order MemoryOrder(std::span<const Value> values);
  // A tensor of that shape, from its elements in that order of axes.
  Value Arrange(const Value& flat, const Shape& shape, const Order& order);
  // With a single axis for each list of axes.
  static Value Group(const Value& x, std::initializer_list<Order> groups);

 private:
  struct Scope {
    Graph graph;
    std::vector<Value> captured;     // Whole nodes from outside, which are the body's last inputs.
    std::map<NodeId, NodeId> twins;  // For a node of the scope around it, the one that stands here.
  };

  std::vector<Value> BroadcastAll(std::span<const Value> values);
  Value Append(int32_t depth, Node node);
  // A node whose results are floats of those shapes.
  std::vector<Value> AddWithResults(Node::Kind kind, std::span<const Shape> shapes,
                                    std::span<const Value> operands);
  Value Sum(Reduction reduction, std::span<const Value> operands, std::span<const int64_t> axes);
  std::vector<Value> AddLoop(Loop loop, std::span<const Value> operands);
  void CheckShape(const Shape& shape) const;

  // Checks a recurrence's operands, and gives the shapes of its results.
  std::vector<Shape> ResultShapes(const LayerSpec& spec, int64_t ways, const Value& x,
                                  std::span<const Value> state) const;

  View ViewAt(int32_t depth, const Value& value);
  // Replaces an axis by those of a tensor of its indices, which begins at `first`.
  Value Along(const Value& x, int64_t axis, int64_t first, std::span<const Layout> indices);
  const Constant::Values& ValuesOf(const Value& value, Type type);
  // The constants, of those types, that a node with constant operands gives.
  std::vector<Value> Folded(const Node& node, std::span<const Value> operands,
                            std::span<const Type> types);
  void CountFolded(int64_t bytes, int64_t work);

  Limits limits_;
  std::vector<Scope> scopes_;
  std::string origin_;
  int64_t nodes_ = 0, folded_bytes_ = 0, folded_work_ = 0;
};

// A graph with the same ports and states, built again under a rule. It throws as a builder does.
Graph Rewritten(const Graph& graph, const std::function<Builder::Rule(Builder&)>& make_rule);

}  // namespace rondo::graph

// What a model computes for one call of one caller, at fixed sizes.
//
// No node can see the callers beside it: back ends add that axis. A node's value is a flat array,
// and changes of layout are not nodes but the views through which nodes read each other.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/tensor.h"
#include "graph/layout.h"
#include "graph/scalar.h"
#include "kernels/spec.h"

namespace rondo::graph {

using NodeId = int32_t;

// A tensor whose elements are some of a node's.
struct View {
  NodeId node = 0;
  int64_t offset = 0;
  std::vector<Layout> axes;

  Shape shape() const;
  int64_t size() const { return flat().size(); }
  Layout flat() const { return Layout::Merge(axes); }
  // For each element, in row-major order, its index in the node.
  std::vector<int64_t> Offsets() const;
  // The least and the greatest of those.
  std::pair<int64_t, int64_t> Bounds() const;
  // Whether it shows a node of that size whole and in order.
  bool Shows(int64_t whole) const { return offset == 0 && size() == whole && flat().contiguous(); }

  auto operator<=>(const View&) const = default;
};

// The axes of a contiguous tensor.
std::vector<Layout> RowMajor(const Shape& shape);

// Each kind of node says which operands it takes, by their axes, and what its value is.

// No operands.
struct Input {
  int32_t port = 0;
};

// No operands. The vector of the node's type holds the values.
struct Constant {
  struct Values {
    std::vector<float> floats;
    std::vector<int64_t> integers;
  };

  std::shared_ptr<const Values> values;
};

// Operands [size].
struct Map {
  Op op = Op::kCopy;
};

// A table [entries, size], whose first axis has one mode, and indices [size] of its entries.
// Element i is that of the table at (indices[i], i).
struct Gather {};

// Operands [any size], each of which fills a part of the value. The parts cover it once.
struct Join {
  struct Part {
    int64_t offset = 0;
    Layout layout;
  };

  std::vector<Part> parts;
};

enum class Reduction : uint8_t {
  kSum,
  kProduct,
  kMax,  // These two keep a NaN.
  kMin,
  kArgMax,  // These two give an integer: the first such place.
  kArgMin,
  kDot,  // The sum of the products of two operands.
};

// What joins two terms, for a reduction that gives no place.
constexpr Op OpOf(Reduction reduction) {
  if (reduction == Reduction::kMax) return Op::kMax;
  if (reduction == Reduction::kMin) return Op::kMin;
  return reduction == Reduction::kProduct ? Op::kMul : Op::kAdd;
}

// "sum", "arg_max" and so on.
std::string_view Name(Reduction reduction);

// Operands [size, terms], with one term at least.
struct Reduce {
  Reduction reduction = Reduction::kSum;
};

// A product of floats with constant weights: activation(bias + the sum of x w over all operands).
// Operands x [groups, places, depth]; the value is [places, groups, outputs].
struct Product {
  static constexpr size_t kMostOperands = 2;

  int64_t depth() const { return std::ssize(*weights) / (groups * outputs); }

  int64_t groups = 1, places = 1, outputs = 1;
  // [groups, outputs, the operands' depths one after another].
  std::shared_ptr<const std::vector<float>> weights;
  std::vector<float> bias;  // [groups, outputs].
  Op activation = Op::kCopy;
  float parameter = 0;  // The activation's second operand.
};

// One layer of a cell that Rondo has kernels for. The second direction runs from the last step.
// Operands x [steps, batch, inputs], h [directions, batch, hidden], and for an LSTM c likewise. The
// value is y [steps, batch, directions, hidden], then the last h, then any last c.
struct Recurrence {
  LayerSpec spec;                               // With biases, and no projection.
  std::shared_ptr<const StackWeights> weights;  // For each direction.
};

// The next four are for gradients, where weights are inputs. Only a graph's tasks have them.

// As Recurrence, with four more operands: the weights of x and of h [directions, gates * hidden,
// columns], and their biases [directions, gates * hidden]. Its results are y, h and any c.
struct TrainedRecurrence {
  LayerSpec spec;
};

// Operands: the whole y of a trained recurrence, and then the gradient at each of its results. The
// results are the gradients at its operands, those at the weights only where they are wanted.
struct RecurrenceGradient {
  bool of_weights = true;
};

// Operands [groups, rows, depth] and [groups, columns, depth], for which IsMatrix holds. The value
// is their product [groups, rows, columns].
struct MatrixProduct {};

// Operands [count, width] and indices [count]. The value is [entries, width], each of whose rows is
// the sum of those with its index.
struct Scatter {};

// Whether the last two axes have one mode each, and one of them lies without gaps within the other.
bool IsMatrix(const View& view);

struct Graph;

// Runs a body `count` times, which is once at least. Operands are the body's inputs, in its order:
// the first values of what is `carried` [size], then all others [count, size], of which each pass
// takes its own row. Those rows are contiguous and evenly spaced. The body gives the next carried
// values, and then what is stacked. A loop has no value of its own.
struct Loop {
  int64_t count = 1;
  int32_t carried = 0;
  std::shared_ptr<const Graph> body;
};

// Its operand has no axes, and names a node that has results in place of a value. Those of a loop
// are the outputs of its body: the last of one that is carried, and otherwise all [count, size].
struct ResultOf {
  int32_t output = 0;
};

struct Node {
  using Kind =
      std::variant<Input, Constant, Map, Gather, Join, Reduce, Product, Recurrence, Loop, ResultOf,
                   TrainedRecurrence, RecurrenceGradient, MatrixProduct, Scatter>;

  template <typename T>
  const T* as() const {
    return std::get_if<T>(&kind);
  }

  bool has_results() const {
    return as<Loop>() || as<TrainedRecurrence>() || as<RecurrenceGradient>();
  }

  Kind kind;
  Type type = Type::kFloat;
  int64_t size = 0;
  std::vector<View> operands;
  std::string origin;  // What it came from in the model's file, for errors and listings.
};

// An input or an output, as callers see it.
struct Port {
  std::string name;
  DType type = DType::kF32;
  Shape shape;
};

// What back ends hold the values of a port in.
constexpr Type TypeOf(DType type) {
  return IsFloat(type) || type == DType::kBool ? Type::kFloat : Type::kInteger;
}

// A port without a name, for values that pass between graphs.
inline Port PortFor(Type type, int64_t size) {
  return {"", type == Type::kFloat ? DType::kF32 : DType::kI64, {size}};
}

// An input that each step of a sequence takes from an output of the step before. The two have
// the same size and type.
struct State {
  int32_t input = 0, output = 0;
};

struct Graph {
  std::vector<Node> nodes;  // Each comes after its operands.
  std::vector<Port> inputs, outputs;
  std::vector<View> results;  // One for each output.
  std::vector<State> states;
};

// For each node, how many operands and results view it.
std::vector<int32_t> CountUses(const Graph& graph);

// For each node that has results, the node of each, where there is one.
std::map<NodeId, std::map<int32_t, NodeId>> FindResults(const Graph& graph);

// Removes the nodes that no output needs.
void Prune(Graph& graph);

// A line for each node.
std::string Print(const Graph& graph);

// The multiply-adds and other operations of one call, roughly.
int64_t Work(const Graph& graph);
int64_t Work(const Node& node);

}  // namespace rondo::graph

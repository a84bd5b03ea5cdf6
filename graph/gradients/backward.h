// Differentiates a graph in reverse.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "graph/builder.h"
#include "graph/gradients/adjoint.h"
#include "graph/gradients/flow.h"

namespace rondo::graph {

// Adds a graph's nodes to a builder, and then those of its gradients. The graph's products are not
// fused, and its recurrences are trained ones outside any loop. It and the builder outlive this.
//
// A loop keeps only what it carries, and its backward pass computes each pass again.
class Backward {
 public:
  // `wanted` marks the inputs whose gradients are asked for, and `seeded` the outputs that get one.
  Backward(Builder& builder, const Graph& graph, std::span<const Value> inputs,
           const std::vector<bool>& wanted, const std::vector<bool>& seeded);

  std::vector<Value> Outputs() const;

  // Once. Takes a gradient for each seeded output, in order. Gives one for each input, which is
  // absent where none flows to it.
  std::vector<std::optional<Value>> Gradients(std::span<const Value> seeds);

 private:
  void FindRecomputed();
  // A node's value, for a rule.
  Value Saved(NodeId id);
  Value Saved(const View& view) { return builder_.Select(Saved(view.node), view); }

  void Add(const View& view, const Contribution& gradient);
  // The gradient at a node's result, which may be zero.
  Value AtResult(NodeId id, int32_t result, const Shape& shape);

  void DeriveValue(NodeId id);
  void DeriveRecurrence(NodeId id);
  void DeriveLoop(NodeId id);

  Builder& builder_;
  const Graph& graph_;
  Flow flow_;
  std::vector<const View*> seeded_;
  std::map<NodeId, std::map<int32_t, NodeId>> results_;
  std::vector<std::vector<Value>> values_;  // A loop's end with each pass's carried inputs.
  std::vector<Adjoint> adjoints_;
  std::vector<bool> recomputed_;
  std::map<NodeId, Value> again_;
};

}  // namespace rondo::graph

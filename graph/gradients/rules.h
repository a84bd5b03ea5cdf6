// The gradients of the nodes that have a value: one rule for each kind.
#pragma once

#include <functional>

#include "graph/gradients/adjoint.h"

namespace rondo::graph {

// One node, as its rule sees it.
struct Derivation {
  Builder& b;
  const Node& node;
  Value gradient;  // At its value.
  // What the forward pass has computed. A rule asks only for what it needs.
  std::function<Value(size_t)> operand;
  std::function<Value()> value;
  // Adds to the gradient at some elements of an operand's node.
  std::function<void(const View&, const Contribution&)> add;
};

// For that operand, through which a gradient flows.
void DeriveMap(const Derivation& map, size_t operand);
void Derive(const Derivation& derivation, size_t operand);

}  // namespace rondo::graph

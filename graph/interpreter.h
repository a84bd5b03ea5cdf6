// Runs a graph plainly, in double precision. It is the oracle of the passes and the back ends.
#pragma once

#include <span>
#include <vector>

#include "base/result.h"
#include "graph/graph.h"

namespace rondo::graph {

using Scalars = std::vector<Scalar>;

// Takes and gives the values of every port, the states' too. A fault is kInvalidArgument.
Result<std::vector<Scalars>> Interpret(const Graph& graph, std::span<const Scalars> inputs);

// The values of a node whose operands are those constants: one, or for a loop each of its results.
Result<std::vector<Scalars>> Fold(const Node& node, std::span<const Node* const> operands);

// Between tensors of any type of number and their values in that type's Type.
Scalars ToScalars(const TensorView& tensor);
Tensor ToTensor(const Scalars& values, DType type, Shape shape);

// What a caller is told of a fault in that node.
Error FaultIn(Op op, const std::string& origin);

}  // namespace rondo::graph

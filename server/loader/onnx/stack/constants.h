// Parts a graph's constants from the nodes that depend on its inputs.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"
#include "onnx/onnx.pb.h"

namespace rondo::onnx::stack {

// Those that depend on an input's elements or on its shape, in the file's order.
std::vector<const Node*> VaryingNodes(const Graph& graph);

// The constants that those nodes read, as the importer folds them.
Result<NamedTensors> FoldConstants(const Model& file, std::span<const Node* const> varying,
                                   int64_t memory_bytes);

// The name among them of a node's attribute "value".
std::string ValueName(const Node& node);

}  // namespace rondo::onnx::stack

// What nodes read, through their inner graphs too.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "onnx/onnx.pb.h"

namespace rondo::onnx::causal {

using Nodes = google::protobuf::RepeatedPtrField<Node>;

bool HasSubgraphs(const Node& node);

// Calls `visit` with each use that the node's inner graphs make of a value from around them.
void ForEachCapture(Node& node, const std::function<void(std::string&)>& visit);
std::vector<std::string> CapturesOf(const Node& node);

// The nodes that those values need, each after those that it reads from.
std::vector<const Node*> InOrder(const Nodes& nodes, std::span<const std::string> needed);

// The function's nodes, with the attributes of that call in place of references to them.
Nodes BodyOf(const Function& function, const Node& call);

}  // namespace rondo::onnx::causal

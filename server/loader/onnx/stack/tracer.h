// Follows a graph's nodes with symbols in place of tensors: one rule for each operator.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "base/tensor.h"
#include "onnx/onnx.pb.h"
#include "server/loader/onnx/stack/layers.h"
#include "server/loader/onnx/stack/symbol.h"

namespace rondo::onnx::stack {

// What is known after some of the nodes.
struct Trace {
  // Declines a value that no node has made.
  Symbol Find(const std::string& name) const;

  int64_t opset = 0;
  const NamedTensors& constants;
  Layers layers;
  std::map<std::string, Symbol> symbols;
  // These have lost all their axes of size 1, which an open size may be too.
  std::set<std::string> open_ranks;
  bool ids_were_floats = false;
};

bool HasRule(const Node& node);

// Adds the outputs of a node that has a rule, and any layer that it is. Or else declines it.
void Follow(const Node& node, Trace& trace);

}  // namespace rondo::onnx::stack

// How one operator becomes nodes of a graph. Each family of operators has a table of these.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "server/loader/onnx/import/program.h"

namespace rondo::onnx {
class Node;
}  // namespace rondo::onnx

namespace rondo::onnx::lowering {

class Operation;

// A set of a node's inputs, with a bit for each.
template <typename... Indices>
constexpr uint32_t Inputs(Indices... indices) {
  return ((1U << indices) | ...);
}

constexpr bool Includes(uint32_t inputs, size_t index) {
  return index < 32 && (inputs >> index & 1) != 0;
}

struct Rule {
  std::string_view name;
  void (*lower)(Operation&) = nullptr;
  // All that it may have, with spaces between them. "mode=a|b" lists the values of a text, in any
  // case. "to:type" is an element type, and "body:graph" a subgraph. "value:tensor" becomes the
  // node's last input.
  std::string_view attributes;
  uint32_t constant = 0;    // The inputs that must not depend on data.
  uint32_t shape_only = 0;  // The inputs whose elements it does not read.
  int64_t since = 0;        // The first opset, where an operator has several rules.
  // Declines those nodes that `lower` cannot take, where the fields above cannot say it.
  void (*check)(const Program&, const Step&) = nullptr;
};

// The newest whose operators the rules were written from.
inline constexpr int64_t kNewestOpset = 29;

// Null where there is none.
const Rule* FindRule(std::string_view name, int64_t opset);

// Likewise, among those that only a program for gradients has. A random node reads just the shape
// of its input, and gets the key as a second one.
const Rule* FindTrainingRule(const Node& node);

std::span<const Rule> ActivationRules();
std::span<const Rule> ArithmeticRules();
std::span<const Rule> ControlRules();
std::span<const Rule> ConvolutionRules();
std::span<const Rule> GeneratorRules();
std::span<const Rule> IndexingRules();
std::span<const Rule> LayoutRules();
std::span<const Rule> NormalizationRules();
std::span<const Rule> PoolingRules();
std::span<const Rule> ProductRules();
std::span<const Rule> RecurrentRules();
std::span<const Rule> ReductionRules();
std::span<const Rule> ResizeRules();
std::span<const Rule> ScatterRules();
std::span<const Rule> SequenceRules();
std::span<const Rule> SignalRules();

}  // namespace rondo::onnx::lowering

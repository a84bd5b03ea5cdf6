// How one operator treats time. Each family of operators has a table of rules.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "server/loader/onnx/causal/writer.h"

namespace rondo::onnx::causal {

// A node, as its rule sees it. Some input is of the kind Steps or Sizes, and none is Refused.
struct Operation {
  // One that is not given, past the node's inputs.
  const Fact& input(size_t index = 0) const;
  // Of the first input. Null where it has none.
  const Steps* time() const { return input().as<Steps>(); }

  int64_t Int(std::string_view name, int64_t absent) const;
  std::string_view Text(std::string_view name, std::string_view absent) const;
  std::vector<int64_t> Ints(std::string_view name, std::vector<int64_t> absent = {}) const;
  // Integers that older opsets give as an attribute, and newer ones as an input.
  std::optional<Sizes> List(std::string_view name, size_t index) const;
  // The same for axes of a tensor of that rank, counted from the first.
  std::optional<std::vector<int64_t>> Axes(std::string_view name, size_t index, int64_t rank) const;
  // The attribute "axis", of the first input.
  int64_t Axis(int64_t absent) const;

  // Checks that the value is the same at every step.
  void CheckFixed(const Fact& value) const;

  Writer& writer;
  Node node;
  int64_t opset = 0;
  std::vector<Fact> inputs;
  Captures captures;
  std::set<size_t> first_states;  // The inputs that the rule has taken as such.
};

using Facts = std::vector<Fact>;

struct Rule {
  std::string_view names;  // With spaces between them.
  Facts (*apply)(Operation&) = nullptr;
};

// Of an axis that may count from the end.
int64_t AxisIndex(int64_t axis, int64_t rank);

// For an axis of an input along which the node treats each place alone: that axis in its outputs.
using AxisMap = std::function<std::optional<int64_t>(size_t input, int64_t axis)>;

// The node as it is, where it treats each step alone.
Facts Stepwise(Operation& op, const AxisMap& map);
// The same where it keeps the axes of its first input, and mixes only the places of `mixed`.
Facts StepwiseBut(Operation& op, std::span<const int64_t> mixed);

// A node whose inputs are Sizes and constants, if it is one that computes with sizes.
std::optional<Facts> ComputeSizes(Operation& op);
// Whether the node gives only elements of its first input, or for Concat of all.
bool OnlyMoves(const Node& node);

std::span<const Rule> LayoutRules();
std::span<const Rule> RecurrentRules();
std::span<const Rule> SliceRules();
std::span<const Rule> SlidingRules();
std::span<const Rule> StepwiseRules();

// Declines an operator that has no rule.
Facts ApplyRule(Operation& op);

// Whether the word is among those, which have spaces between them.
bool IsAmong(std::string_view word, std::string_view words);

}  // namespace rondo::onnx::causal

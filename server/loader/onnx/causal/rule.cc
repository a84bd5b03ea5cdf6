#include "server/loader/onnx/causal/rule.h"

#include <algorithm>
#include <ranges>

#include "server/loader/onnx/causal/windows.h"
#include "server/loader/onnx/file.h"

namespace rondo::onnx::causal {
namespace {

void RefuseLast(const Fact& value) {
  const auto* last = value.as<Last>();
  if (last == nullptr) return;
  throw Blamed{Fail(Code::kFailedPrecondition,
                    "{} looks ahead to the end of the sequence, for a value that earlier steps use",
                    last->origin)
                   .error()};
}

// Where the outputs have their steps, from the inputs that have some.
Steps JointTime(const Operation& op, const AxisMap& map) {
  std::optional<Steps> joint;
  int64_t each = 0;
  for (size_t index = 0; index < op.inputs.size(); ++index) {
    const Fact& input = op.inputs[index];
    RefuseLast(input);
    const auto* time = input.as<Steps>();
    if (time == nullptr) continue;
    const std::optional<int64_t> axis = map(index, time->axis);
    if (!axis) LooksAhead("looks ahead: it works across the whole axis of time");
    if (!joint) (joint = *time)->axis = *axis;
    if (each == 0) each = input.SizeOf(time->axis).steps;
    if (*axis != joint->axis) LooksAhead("looks ahead: it pairs every step with every other");
    if (time->extra != joint->extra || time->outer != joint->outer ||
        input.SizeOf(time->axis).steps != each) {
      Decline("has inputs whose steps do not match");
    }
    if (time->known < joint->known || joint->culprit.empty()) joint->culprit = time->culprit;
    joint->known = std::min(joint->known, time->known);
    joint->newest = std::min(joint->newest, time->newest);
    joint->at_least |= time->at_least;
  }
  if (!joint) LooksAhead("computes with the number of steps");
  return *joint;
}

}  // namespace

const Fact& Operation::input(size_t index) const {
  static const Fact absent;
  return index < inputs.size() ? inputs[index] : absent;
}

int64_t Operation::Int(std::string_view name, int64_t absent) const {
  return IntegerAttribute(node, name, absent);
}

std::string_view Operation::Text(std::string_view name, std::string_view absent) const {
  const Attribute* found = FindAttribute(node, name);
  return found == nullptr ? absent : found->s();
}

std::vector<int64_t> Operation::Ints(std::string_view name, std::vector<int64_t> absent) const {
  const Attribute* found = FindAttribute(node, name);
  if (found == nullptr) return absent;
  return {found->ints().begin(), found->ints().end()};
}

std::optional<Sizes> Operation::List(std::string_view name, size_t index) const {
  if (input(index).given()) return input(index).ToSizes();
  if (FindAttribute(node, name) == nullptr) return std::nullopt;
  Sizes sizes;
  for (const int64_t value : Ints(name)) sizes.push_back({0, value});
  return sizes;
}

std::optional<std::vector<int64_t>> Operation::Axes(std::string_view name, size_t index,
                                                    int64_t rank) const {
  if (!input(index).given() && FindAttribute(node, name) == nullptr) return std::nullopt;
  std::vector<int64_t> axes = input(index).given() ? input(index).ToIntegers() : Ints(name);
  for (int64_t& axis : axes) axis = AxisIndex(axis, rank);
  return axes;
}

int64_t Operation::Axis(int64_t absent) const {
  return AxisIndex(Int("axis", absent), input().rank());
}

void Operation::CheckFixed(const Fact& value) const {
  RefuseLast(value);
  if (value.as<Sizes>()) LooksAhead("computes with the number of steps");
  if (!value.as<Fixed>()) Decline("has an operand that changes from step to step");
}

int64_t AxisIndex(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) Decline("names axis {} of {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Facts Stepwise(Operation& op, const AxisMap& map) {
  const Steps time = JointTime(op, map);
  for (size_t index = 0; index < op.inputs.size(); ++index) {
    Fact& input = op.inputs[index];
    if (input.as<Steps>()) input = Narrow(op.writer, input, time.newest);
    for (int64_t axis = 0; input.as<Fixed>() && axis < input.rank(); ++axis) {
      if (map(index, axis) != time.axis || input.shape[axis] == 1) continue;
      Decline("has an operand for exactly {} steps", input.shape[axis]);
    }
  }
  Facts outputs = op.writer.Add(op.node, op.inputs);
  for (Fact& output : outputs) {
    if (output.given()) output.kind = time;
  }
  return outputs;
}

Facts StepwiseBut(Operation& op, std::span<const int64_t> mixed) {
  return Stepwise(op, [&](size_t input, int64_t axis) {
    return input == 0 && !std::ranges::contains(mixed, axis) ? std::optional(axis) : std::nullopt;
  });
}

bool IsAmong(std::string_view word, std::string_view words) {
  return std::ranges::any_of(words | std::views::split(' '),
                             [&](const auto& one) { return std::string_view(one) == word; });
}

bool OnlyMoves(const Node& node) {
  return IsStandard(node) &&
         IsAmong(node.op_type(),
                 "Cast Concat Expand Flatten Gather Reshape Slice Split Squeeze Tile Transpose "
                 "Unsqueeze");
}

Facts ApplyRule(Operation& op) {
  if (std::optional<Facts> sizes = ComputeSizes(op)) return *std::move(sizes);
  for (const auto rules :
       {LayoutRules(), RecurrentRules(), SliceRules(), SlidingRules(), StepwiseRules()}) {
    for (const Rule& rule : rules) {
      if (IsAmong(op.node.op_type(), rule.names)) return rule.apply(op);
    }
  }
  Decline("has no rule for running step by step");
}

}  // namespace rondo::onnx::causal

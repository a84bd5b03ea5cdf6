// Sequences of tensors, and optional values. Both exist only during an import.
#include <algorithm>
#include <utility>

#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

// The second or third input, which may count from the end. `most` is the last place that is
// allowed.
int64_t Position(const Operation& op, size_t index, int64_t most) {
  const int64_t size = std::ssize(op.sequence(0));
  const int64_t given = op.HasInput(index) ? op.ConstantInt(index) : most;
  const int64_t position = given < 0 ? given + size : given;
  if (position < 0 || position > most)
    Reject("a sequence of {} tensors has no position {}", size, given);
  return position;
}

void SequenceEmpty(Operation& op) { op.Give(Sequence()); }

void SequenceConstruct(Operation& op) {
  op.CheckSameType(0, op.inputs());
  Sequence all;
  for (int64_t index = 0; index < op.inputs(); ++index) all.push_back(op.array(index));
  op.Give(std::move(all));
}

void SequenceAt(Operation& op) {
  const Sequence& all = op.sequence(0);
  op.Give(all[Position(op, 1, std::ssize(all) - 1)]);
}

void SequenceInsert(Operation& op) {
  Sequence all = op.sequence(0);
  all.insert(all.begin() + Position(op, 2, std::ssize(all)), op.array(1));
  op.Give(std::move(all));
}

void SequenceErase(Operation& op) {
  Sequence all = op.sequence(0);
  all.erase(all.begin() + Position(op, 1, std::ssize(all) - 1));
  op.Give(std::move(all));
}

void SequenceLength(Operation& op) {
  op.Give(op.b.Integer(std::ssize(op.sequence(0))), DType::kI64);
}

void SplitToSequence(Operation& op) {
  const Value& x = op.input();
  const int64_t axis = op.Axis(0), size = x.size(axis);
  Shape sizes;
  if (op.HasInput(1) && op.input(1).rank() > 0) {
    sizes = op.ConstantInts(1);
  } else {
    const int64_t each = op.HasInput(1) ? Bounded(op.ConstantInt(1), 1, "split") : 1;
    op.evaluator.Count(size / each);
    for (int64_t first = 0; first < size; first += each)
      sizes.push_back(std::min(each, size - first));
  }
  // ONNX ignores keepdims beside a split, but PyTorch and ONNX Runtime heed it beside a scalar 1.
  const bool singly = !op.HasInput(1) || (op.input(1).rank() == 0 && op.ConstantInt(1) == 1);
  const bool drops = singly && op.Int("keepdims", 1) == 0;
  Sequence parts;
  int64_t first = 0;
  for (const int64_t part : sizes) {
    parts.push_back(
        {drops ? op.b.At(x, axis, first) : op.b.Slice(x, axis, first, part), op.type()});
    first += part;
  }
  if (first != size) Reject("its parts have {} places in all, and its axis has {}", first, size);
  op.Give(std::move(parts));
}

void ConcatFromSequence(Operation& op) {
  Emitter& b = op.b;
  const Sequence& all = op.sequence(0);
  op.evaluator.Count(std::ssize(all));
  if (all.empty()) Reject("its sequence is empty");
  std::vector<Value> parts;
  for (const Array& part : all) parts.push_back(part.value);
  const bool stacks = op.Int("new_axis", 0) != 0;
  const int64_t axis = AxisIndex(op.Int("axis"), parts[0].rank() + (stacks ? 1 : 0));
  const auto fits = [&](const Value& part) { return part.shape() == parts[0].shape(); };
  if (stacks) return op.Give(b.Stack(parts, axis), all[0].type);
  if (!std::ranges::all_of(parts, fits)) return op.Give(b.Concat(parts, axis), all[0].type);
  op.Give(b.Regroup(b.Stack(parts, axis), axis, 2, {std::ssize(parts) * parts[0].size(axis)}),
          all[0].type);
}

void Optional(Operation& op) { op.Give(op.item(0)); }

void OptionalGetElement(Operation& op) {
  if (!op.HasInput(0)) Reject("its optional is empty");
  op.Give(op.item(0));
}

void OptionalHasElement(Operation& op) {
  op.Give(op.b.Float(op.HasInput(0) ? 1 : 0), DType::kBool);
}

constexpr Rule kRules[] = {
    {"ConcatFromSequence", ConcatFromSequence, "axis new_axis"},
    {"Optional", Optional, "type"},
    {"OptionalGetElement", OptionalGetElement},
    {.name = "OptionalHasElement", .lower = OptionalHasElement, .shape_only = Inputs(0)},
    {"SequenceAt", SequenceAt, "", Inputs(1)},
    {"SequenceConstruct", SequenceConstruct},
    {"SequenceEmpty", SequenceEmpty, "dtype:type"},
    {"SequenceErase", SequenceErase, "", Inputs(1)},
    {"SequenceInsert", SequenceInsert, "", Inputs(2)},
    {.name = "SequenceLength", .lower = SequenceLength, .shape_only = Inputs(0)},
    {"SplitToSequence", SplitToSequence, "axis keepdims", Inputs(1)},
};

}  // namespace

std::span<const Rule> SequenceRules() { return kRules; }

}  // namespace rondo::onnx::lowering

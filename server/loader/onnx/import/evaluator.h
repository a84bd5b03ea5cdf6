// Runs a program's steps on values of a graph, and so builds that graph.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "server/loader/onnx/import/emitter.h"
#include "server/loader/onnx/import/program.h"
#include "server/loader/onnx/import/rule.h"

namespace rondo::onnx::lowering {

// ONNX's sequence of tensors. Its length is always known.
using Sequence = std::vector<Array>;

// What a name in the file stands for. An empty optional is the same as an input that is left out.
using Item = std::variant<std::monostate, Array, Sequence>;

// Rejects any other kind of item.
const Array& ArrayOf(const Item& item);

// It serves one import. The program outlives it.
class Evaluator {
 public:
  explicit Evaluator(const Program& program);

  const Program& program() const { return program_; }
  Emitter& emitter() { return emitter_; }
  // The item that was last given to that value.
  Item& operator[](ValueId id) { return items_[id]; }

  // Each reads its inputs' items, and sets those of its outputs.
  void Run(const Block& block);
  void Run(const Step& step);

  // Counts steps, passes of loops and items that are copied, against a limit.
  void Count(int64_t work);
  // Gives it back, with the arrays of a sequence counted.
  Item Counted(Item item);
  // Of a constant with one element.
  bool IsTrue(const Item& item);

 private:
  const Program& program_;
  Emitter emitter_;
  std::vector<Item> items_;
  int64_t work_ = 0;
};

// One run of a step, as its rule sees it. Its getters reject an input of another kind.
class Operation : public Attributes {
 public:
  Operation(Evaluator& evaluator, const Step& step)
      : Attributes(step.attributes), b(evaluator.emitter()), evaluator(evaluator), step(step) {}

  int64_t inputs() const { return std::ssize(step.inputs); }
  bool HasInput(size_t index) const { return item(index).index() != 0; }
  const Item& item(size_t index) const { return evaluator[step.input(index)]; }
  const Array& array(size_t index) const;
  const Sequence& sequence(size_t index) const;
  DType type(size_t index = 0) const { return array(index).type; }
  const Value& input(size_t index = 0) const { return array(index).value; }
  // An input of at least that rank, of exactly that rank, or of exactly that shape.
  const Value& InputFrom(size_t index, int64_t rank) const;
  const Value& InputOf(size_t index, int64_t rank) const;
  const Value& InputShaped(size_t index, const Shape& shape) const;
  // An input with one element, without its axes.
  Value Scalar(size_t index) const { return b.Reshape(input(index), {}); }
  // Checks that those of the inputs from `first` up to `end` that are given have one type.
  void CheckSameType(int64_t first, int64_t end) const;

  // The elements of a constant input.
  std::vector<int64_t> ConstantInts(size_t index) const;
  std::vector<float> ConstantFloats(size_t index) const;
  int64_t ConstantInt(size_t index) const;
  Shape ConstantShape(size_t index) const;
  // Integers that older opsets give as an attribute, and newer ones as an input.
  std::optional<std::vector<int64_t>> List(std::string_view name, size_t index) const;
  // The attribute "axis", of the first input.
  int64_t Axis(int64_t absent) const { return AxisIndex(Int("axis", absent), input().rank()); }

  bool Wants(size_t output) const;
  // Each sets the next output. The type is the first input's unless it is given.
  void Give(Item item);
  void Give(const Value& value, DType type) { Give(Array{value, type}); }
  void Give(const Value& value) { Give(value, type()); }
  // For a result that may have left the range of a narrow integer type.
  void GiveWrapped(const Value& value) { Give(b.Wrap(value, type())); }
  size_t given() const { return given_; }

  Emitter& b;
  Evaluator& evaluator;
  const Step& step;

 private:
  size_t given_ = 0;
};

}  // namespace rondo::onnx::lowering

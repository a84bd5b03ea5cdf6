#include "server/loader/onnx/import/evaluator.h"

#include <utility>

namespace rondo::onnx::lowering {
namespace {

constexpr int64_t kMaxWork = 1 << 22;
// Of values within a graph, which may have more axes than a tensor on the wire.
constexpr int64_t kMaxInnerRank = 32;

}  // namespace

const Array& ArrayOf(const Item& item) {
  if (const auto* array = std::get_if<Array>(&item)) return *array;
  Reject("it needs a tensor where it has a sequence, or nothing");
}

Evaluator::Evaluator(const Program& program)
    : program_(program), emitter_(program.for_gradients), items_(program.values) {}

void Evaluator::Run(const Block& block) {
  Count(1 + std::ssize(block.inputs) + std::ssize(block.outputs));
  for (const Step& step : block.steps) Run(step);
}

void Evaluator::Run(const Step& step) {
  Naming(step.origin, [&] {
    Count(1 + std::ssize(step.inputs) + std::ssize(step.outputs) + step.attributes.Entries());
    emitter_.set_origin(step.origin);
    Operation operation(*this, step);
    step.rule->lower(operation);
    for (size_t index = operation.given(); index < step.outputs.size(); ++index) {
      if (operation.Wants(index)) Reject("it has no output {}", index);
    }
  });
}

void Evaluator::Count(int64_t work) {
  work_ += work;
  if (work_ <= kMaxWork) return;
  graph::Throw(Code::kResourceExhausted,
               "following the graph's nodes and loops takes more than {} steps", kMaxWork);
}

Item Evaluator::Counted(Item item) {
  if (const auto* sequence = std::get_if<Sequence>(&item)) Count(std::ssize(*sequence));
  return item;
}

bool Evaluator::IsTrue(const Item& item) {
  const Array& condition = ArrayOf(item);
  if (condition.type != DType::kBool || condition.value.size() != 1) {
    Reject("its condition is {} {}; it must be one boolean", Name(condition.type),
           ShapeText(condition.value.shape()));
  }
  return emitter_.ReadFloats(condition.value)[0] != 0;
}

const Array& Operation::array(size_t index) const {
  if (const auto* found = std::get_if<Array>(&item(index))) return *found;
  Reject("it needs a tensor as input {}", index);
}

const Sequence& Operation::sequence(size_t index) const {
  if (const auto* found = std::get_if<Sequence>(&item(index))) return *found;
  Reject("it needs a sequence as input {}", index);
}

const Value& Operation::InputFrom(size_t index, int64_t rank) const {
  if (input(index).rank() >= rank) return input(index);
  Reject("its input {} has shape {}; it needs {} axes at least", index,
         ShapeText(input(index).shape()), rank);
}

const Value& Operation::InputOf(size_t index, int64_t rank) const {
  if (input(index).rank() == rank) return input(index);
  Reject("its input {} has shape {}; it needs {} axes", index, ShapeText(input(index).shape()),
         rank);
}

const Value& Operation::InputShaped(size_t index, const Shape& shape) const {
  if (input(index).shape() == shape) return input(index);
  Reject("its input {} has shape {}; it needs {}", index, ShapeText(input(index).shape()),
         ShapeText(shape));
}

void Operation::CheckSameType(int64_t first, int64_t end) const {
  for (int64_t index = first + 1; index < end; ++index) {
    if (!HasInput(index) || type(index) == type(first)) continue;
    Reject("its inputs are {} and {}; they need one type", Name(type(first)), Name(type(index)));
  }
}

std::vector<int64_t> Operation::ConstantInts(size_t index) const {
  evaluator.Count(input(index).size());
  return b.ReadIntegers(input(index));
}

std::vector<float> Operation::ConstantFloats(size_t index) const {
  evaluator.Count(input(index).size());
  return b.ReadFloats(input(index));
}

Shape Operation::ConstantShape(size_t index) const {
  if (input(index).size() <= kMaxInnerRank) return ConstantInts(index);
  Reject("its input {} names {} axes; the limit is {}", index, input(index).size(), kMaxInnerRank);
}

int64_t Operation::ConstantInt(size_t index) const { return b.ReadIntegers(Scalar(index))[0]; }

std::optional<std::vector<int64_t>> Operation::List(std::string_view name, size_t index) const {
  if (HasInput(index)) return ConstantInts(index);
  return Has(name) ? std::optional(Ints(name)) : std::nullopt;
}

bool Operation::Wants(size_t output) const {
  return output < step.outputs.size() && step.outputs[output] != kAbsent;
}

void Operation::Give(Item item) {
  if (const auto* array = std::get_if<Array>(&item)) {
    if (array->value.type != graph::TypeOf(array->type)) {
      Reject("it does not take inputs of these types");
    }
    if (array->value.rank() > kMaxInnerRank) Reject("its result has over {} axes", kMaxInnerRank);
  }
  if (Wants(given_)) evaluator[step.outputs[given_]] = evaluator.Counted(std::move(item));
  ++given_;
}

}  // namespace rondo::onnx::lowering

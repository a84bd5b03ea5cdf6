// Operators that take a shape, in which one size may follow from the number of steps.
#include <algorithm>
#include <ranges>
#include <utility>

#include "server/loader/onnx/causal/rule.h"
#include "server/loader/onnx/causal/windows.h"

namespace rondo::onnx::causal {
namespace {

// Of sizes from a file.
int64_t Product(std::span<const int64_t> sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (size < 1 || size > (kEndless - 1) / product)
      Decline("makes a tensor with no elements, or with too many");
    product *= size;
  }
  return product;
}

// The shape for one step, and the axis of the size that is open, if any.
std::pair<Shape, std::optional<int64_t>> ForOneStep(const Sizes& sizes) {
  Shape shape;
  std::optional<int64_t> axis;
  for (const Size& size : sizes) {
    if (size.open() && axis) LooksAhead("looks ahead: it pairs every step with every other");
    if (size.steps < 0 || (size.open() && size.rest % size.steps != 0))
      Decline("has a size that is no multiple of the steps");
    if (size.open()) axis = std::ssize(shape);
    shape.push_back(size.open() ? size.steps : size.rest);
  }
  return {shape, axis};
}

// A tensor that is the same at every step, and has that size along that axis.
Fact Repeated(Operation& op, Fact tensor, int64_t axis, Size size) {
  return AlongTime(op.writer, std::move(tensor),
                   {.axis = axis, .extra = size.rest / size.steps, .at_least = size.at_least});
}

// In row-major order, a step's place lies between so many outer places and some inner ones. No
// change of shape alters that.
Fact Reshaped(Operation& op, const Sizes& sizes) {
  Fact x = op.input();
  auto [shape, axis] = ForOneStep(sizes);
  if (!axis) Decline("fixes the number of steps");
  if (sizes[*axis].rest != shape[*axis] * op.time()->extra)
    Decline("gives a shape that does not fit every number of steps");
  if (shape[*axis] > 1) x = Narrow(op.writer, x, 0);
  Steps time = *x.as<Steps>();
  const int64_t outer = Product(std::span(x.shape).first(time.axis)) * time.outer;
  const int64_t before = Product(std::span(shape).first(*axis));
  if (outer % before != 0 || shape[*axis] % (outer / before) != 0)
    LooksAhead("looks ahead: it spreads the steps over several axes");
  time.axis = *axis;
  time.outer = outer / before;
  shape[*axis] = Product(std::vector{shape[*axis], time.width()});
  return AlongTime(op.writer, op.writer.Reshape(x, shape), time);
}

// The size that gives the shape as many elements as x has.
Size Remaining(const Fact& x, const Sizes& others) {
  const auto [shape, axis] = ForOneStep(others);
  const Steps& time = *x.as<Steps>();
  const int64_t each = Product(x.shape) / time.width(), size = each / Product(shape);
  if (each % Product(shape) != 0) Decline("gives a shape that does not fit every number of steps");
  return axis ? Size{0, size} : Size{size, size * time.extra};
}

Facts Reshape(Operation& op) {
  if (op.time() == nullptr) Decline("gives a shape that does not fit every number of steps");
  const Fact& x = op.input();
  Sizes sizes = op.input(1).ToSizes();
  for (int64_t axis = 0; axis < std::min(x.rank(), std::ssize(sizes)); ++axis) {
    if (sizes[axis] == Size() && op.Int("allowzero", 0) == 0) sizes[axis] = x.SizeOf(axis);
  }
  if (const auto left = std::ranges::find(sizes, Size{0, -1}); left != sizes.end()) {
    *left = {0, 1};
    *left = Remaining(x, sizes);
  }
  return {Reshaped(op, sizes)};
}

Facts Flatten(Operation& op) {
  if (op.time() == nullptr) Decline("flattens a shape");
  const Fact& x = op.input();
  const int64_t axis = op.Int("axis", 1) == x.rank() ? x.rank() : op.Axis(1);
  const bool in_front = op.time()->axis < axis;
  const std::span<const int64_t> shape = x.shape;
  const Size fixed{0, Product(in_front ? shape.subspan(axis) : shape.first(axis))};
  const Size open = Remaining(x, {fixed});
  return {Reshaped(op, in_front ? Sizes{open, fixed} : Sizes{fixed, open})};
}

Facts Expand(Operation& op) {
  const Fact& x = op.input();
  Sizes sizes = op.input(1).ToSizes();
  sizes.insert(sizes.begin(), std::max<int64_t>(x.rank() - std::ssize(sizes), 0), {0, 1});
  const int64_t added = std::ssize(sizes) - x.rank();
  auto [shape, axis] = ForOneStep(sizes);
  if (const Steps* time = op.time()) {
    Size own = x.SizeOf(time->axis), &wanted = sizes[time->axis + added];
    own.at_least = wanted.at_least;
    if (axis.value_or(time->axis + added) != time->axis + added)
      LooksAhead("looks ahead: it pairs every step with every other");
    if (wanted != own && wanted != Size{0, 1}) Decline("fixes the number of steps");
    shape[time->axis + added] = 1;
    op.inputs[1] = op.writer.Integers(shape);
    return Stepwise(op, [&](size_t input, int64_t at) {
      return input == 0 ? std::optional(at + added) : std::nullopt;
    });
  }
  op.CheckFixed(x);
  if (!axis || (*axis >= added && x.shape[*axis - added] != 1))
    Decline("fixes the number of steps");
  return {Repeated(op, op.writer.Expand(x, shape), *axis, sizes[*axis])};
}

Facts Tile(Operation& op) {
  const Sizes repeats = op.input(1).ToSizes();
  const auto [shape, axis] = ForOneStep(repeats);
  if (!axis) {
    std::vector<int64_t> mixed;
    for (int64_t at = 0; at < std::ssize(shape); ++at) {
      if (shape[at] != 1) mixed.push_back(at);
    }
    return StepwiseBut(op, mixed);
  }
  if (op.time() != nullptr) LooksAhead("looks ahead: it repeats the whole sequence for each step");
  op.CheckFixed(op.input());
  const Fact tiled = op.writer.Apply(op.node, {op.input(), op.writer.Integers(shape)});
  return {Repeated(op, tiled, *axis, repeats[*axis])};
}

Facts ConstantOfShape(Operation& op) {
  const Sizes sizes = op.input().ToSizes();
  const auto [shape, axis] = ForOneStep(sizes);
  if (!axis) Decline("has a shape that depends on the inputs' values");
  return {Repeated(op, op.writer.Apply(op.node, {op.writer.Integers(shape)}), *axis, sizes[*axis])};
}

// The positions of the steps.
Facts Range(Operation& op) {
  const auto scalar = [&](size_t index) {
    const Sizes sizes = op.input(index).ToSizes();
    if (sizes.size() != 1) Decline("needs three numbers");
    return sizes[0];
  };
  const Size start = scalar(0), limit = scalar(1);
  if (start.open()) LooksAhead("counts from the end of the sequence");
  if (limit.steps != 1 || scalar(2) != Size{0, 1} || start.rest <= -kEndless ||
      start.rest >= kEndless) {
    Decline("does not count the steps one by one");
  }
  Writer& writer = op.writer;
  const Fact count = writer.AddState(DType::kI64, {1});
  writer.SetNext(count, writer.Apply("Add", {count, writer.Number(DType::kI64, 1)}));
  const Fact position = writer.Apply("Add", {count, writer.Integers(std::vector{start.rest})});
  return {Repeated(op, writer.Apply("CastLike", {position, op.input()}), 0,
                   {1, limit.rest - start.rest, limit.at_least})};
}

constexpr Rule kRules[] = {
    {"ConstantOfShape", ConstantOfShape},
    {"Expand", Expand},
    {"Flatten", Flatten},
    {"Range", Range},
    {"Reshape", Reshape},
    {"Tile", Tile},
};

}  // namespace

std::span<const Rule> LayoutRules() { return kRules; }

}  // namespace rondo::onnx::causal

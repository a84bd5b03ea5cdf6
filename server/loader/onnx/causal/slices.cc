// Operators that cut places off an axis, or add some. Along time, they shift a sequence.
#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "server/loader/onnx/causal/rule.h"
#include "server/loader/onnx/causal/windows.h"
#include "server/loader/onnx/file.h"

namespace rondo::onnx::causal {
namespace {

// A place along time, as a distance from the front or from the end.
struct Bound {
  bool from_end = false;
  int64_t offset = 0;
};

Bound BoundOf(Size size, const Steps& time) {
  if (!size.open()) {
    if (size.rest >= kEndless) return {true, 0};
    return {size.rest < 0 && size.rest > -kEndless, size.rest > -kEndless ? size.rest : 0};
  }
  if (size.steps == 1 && !size.at_least)
    return {true, std::min<int64_t>(size.rest - time.extra, 0)};
  if (size.steps == -1 && size.rest <= 0 && !size.at_least && !time.at_least)
    return {false, std::max<int64_t>(time.extra + size.rest, 0)};
  LooksAhead("takes a place that depends on the number of steps");
}

Fact SliceTime(Writer& writer, const Fact& x, Size start, Size end) {
  const Steps& time = PlainTime(x);
  const Bound from = BoundOf(start, time), to = BoundOf(end, time);
  // In a short sequence, such a bound would be negative and count from the end again.
  const bool wraps = end.steps == 1 && end.rest < -1;
  if (!from.from_end && to.from_end) {
    Fact cut = PadBack(writer, PadFront(writer, x, -from.offset, {}), to.offset);
    std::get<Steps>(cut.kind).at_least |= wraps;
    return cut;
  }
  if (!from.from_end && from.offset < to.offset)
    return FirstPlaces(writer, x, from.offset, to.offset);
  if (from.from_end && from.offset < 0 && to.from_end && to.offset == 0 &&
      (!start.open() || start.rest >= -1)) {
    return LastPlaces(writer, x, -from.offset);
  }
  LooksAhead("takes places that are counted from the end of the sequence");
}

Facts Slice(Operation& op) {
  Fact x = op.input();
  const Sizes starts = op.List("starts", 1).value_or(Sizes());
  const Sizes ends = op.List("ends", 2).value_or(Sizes());
  const Shape all = std::views::iota(int64_t{0}, std::ssize(starts)) | std::ranges::to<Shape>();
  const Shape axes = op.Axes("axes", 3, x.rank()).value_or(all);
  const Shape steps = op.input(4).given() ? op.input(4).ToIntegers() : Shape(starts.size(), 1);
  if (op.time() == nullptr) LooksAhead("takes a part that depends on the number of steps");
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != axes.size())
    Decline("has starts, ends, axes and steps that differ in number");
  const Steps time = *op.time();
  Writer& writer = op.writer;
  const auto one = [&](int64_t value) { return writer.Integers(std::vector{value}); };
  std::optional<size_t> along;
  for (size_t at = 0; at < axes.size(); ++at) {
    if (axes[at] == time.axis) {
      along = at;
      continue;
    }
    if (starts[at].open() || ends[at].open())
      LooksAhead("takes a part that depends on the number of steps");
    x = writer.Apply("Slice",
                     {x, one(starts[at].rest), one(ends[at].rest), one(axes[at]), one(steps[at])});
    x.kind = time;
  }
  if (!along) return {x};
  if (steps[*along] < 0) LooksAhead("looks ahead: it reverses the sequence");
  if (steps[*along] != 1) Decline("has a stride along time, so not every step gives an output");
  if (starts[*along] == Size() && !ends[*along].open() && ends[*along].rest >= kEndless) return {x};
  return {SliceTime(writer, x, starts[*along], ends[*along])};
}

Facts Gather(Operation& op) {
  const Fact &x = op.input(), &indices = op.input(1);
  const int64_t axis = op.Axis(0);
  if (op.time() == nullptr || op.time()->axis != axis) {
    return Stepwise(op, [&](size_t input, int64_t at) -> std::optional<int64_t> {
      if (input > 0) return axis + at;
      if (at == axis) return std::nullopt;
      return at < axis ? at : at + indices.rank() - 1;
    });
  }
  if (Elements(indices.shape) != 1 || (!indices.constant && !indices.as<Sizes>()))
    LooksAhead("looks ahead: it may pick any step");
  const Size index = indices.ToSizes()[0];
  const bool last = index == Size{0, -1} || index == Size{1, op.time()->extra - 1};
  if (!last && (index.open() || index.rest < 0 || index.rest >= kEndless))
    LooksAhead("takes a place that depends on the number of steps");
  const Fact place =
      last ? LastPlaces(op.writer, x, 1) : FirstPlaces(op.writer, x, index.rest, index.rest + 1);
  Shape shape = x.shape;
  shape.insert(shape.erase(shape.begin() + axis), indices.rank(), 1);
  Fact picked = op.writer.Reshape(place, shape);
  picked.kind = place.kind;
  return {picked};
}

Facts Concat(Operation& op) {
  const int64_t axis = op.Axis(0);
  const auto runs_along = [&](const Fact& part) {
    return part.as<Steps>() != nullptr && part.as<Steps>()->axis == axis;
  };
  const auto found = std::ranges::find_if(op.inputs, runs_along);
  if (found == op.inputs.end()) {
    return Stepwise(op, [](size_t /*input*/, int64_t at) { return std::optional(at); });
  }
  Fact x = *found;
  for (const Fact& part : op.inputs) {
    if (part.rank() != x.rank()) Decline("joins tensors of different ranks");
  }
  for (const Fact& part : std::span(op.inputs.begin(), found) | std::views::reverse) {
    op.CheckFixed(part);
    x = PadFront(op.writer, x, part.shape[axis], part);
  }
  for (const Fact& part : std::span(found + 1, op.inputs.end())) {
    if (part.as<Steps>()) LooksAhead("looks ahead: it puts one sequence behind another");
    x = PadBack(op.writer, x, part.shape[axis]);
  }
  return {x};
}

Fact FillOf(Operation& op, const Fact& x) {
  const std::string_view mode = op.Text("mode", "constant");
  if (mode == "edge") {
    if (PlainTime(x).known < 0) RefuseLate(PlainTime(x));
    return Places(op.writer, x, 0, 0);  // Only that of the first step is used.
  }
  if (mode != "constant") LooksAhead("looks ahead: it pads the front with later steps");
  const Attribute* value = FindAttribute(op.node, "value");
  if (!op.input(2).given() || Elements(op.input(2).shape) == 0)
    return op.writer.Number(x.type, value != nullptr ? value->f() : 0);
  Fact fill = op.writer.Reshape(op.input(2), {});
  fill.zero = op.input(2).zero;
  return fill;
}

Facts Pad(Operation& op) {
  if (op.time() == nullptr) LooksAhead("pads by an amount that depends on the number of steps");
  op.CheckFixed(op.input(2));
  const Steps time = *op.time();
  const Shape all = std::views::iota(int64_t{0}, op.input().rank()) | std::ranges::to<Shape>();
  const Shape axes = op.Axes("axes", 3, op.input().rank()).value_or(all);
  Shape pads = op.input(1).given() ? op.input(1).ToIntegers() : op.Ints("pads");
  if (pads.size() != 2 * axes.size()) Decline("has {} pads for {} axes", pads.size(), axes.size());
  const size_t along = std::ranges::find(axes, time.axis) - axes.begin();
  const int64_t front = along < axes.size() ? std::exchange(pads[along], 0) : 0;
  const int64_t back = along < axes.size() ? std::exchange(pads[along + axes.size()], 0) : 0;
  Fact x = op.input();
  if (std::ranges::any_of(pads, std::identity())) {
    RemoveAttribute(op.node, "pads");
    x = op.writer.Apply(op.node, {x, op.writer.Integers(pads), op.input(2), op.input(3)});
    x.kind = time;
  }
  x = PadFront(op.writer, x, front, front > 0 ? FillOf(op, x) : Fact());
  return {PadBack(op.writer, x, back)};
}

constexpr Rule kRules[] = {{"Concat", Concat}, {"Gather", Gather}, {"Pad", Pad}, {"Slice", Slice}};

}  // namespace

std::span<const Rule> SliceRules() { return kRules; }

}  // namespace rondo::onnx::causal

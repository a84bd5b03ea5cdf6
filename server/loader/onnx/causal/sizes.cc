// Arithmetic on shapes. A result is a Size for every T, or the node is refused.
#include <algorithm>
#include <ranges>
#include <utility>

#include "server/loader/onnx/causal/rule.h"
#include "server/loader/onnx/file.h"

namespace rondo::onnx::causal {
namespace {

[[noreturn]] void Refuse() { LooksAhead("has a value that depends on the number of steps"); }

// So that no sum or product overflows.
Size Exact(Size size) {
  const auto small = [](int64_t value) { return value > -kEndless && value < kEndless; };
  if (size.at_least || !small(size.steps) || !small(size.rest)) Refuse();
  return size;
}

// Whether a is only a lower bound, and stays one if that is added to it or multiplies it.
bool StaysBound(Size a, Size b) { return a.at_least && !b.open() && b.rest > 0; }

Size Plus(Size a, Size b) {
  if (StaysBound(b, a)) std::swap(a, b);
  const bool at_least = StaysBound(a, b) && std::exchange(a.at_least, false);
  return {Exact(a).steps + Exact(b).steps, a.rest + b.rest, at_least};
}

Size Times(Size a, Size b) {
  if (StaysBound(b, a)) std::swap(a, b);
  const bool at_least = StaysBound(a, b) && std::exchange(a.at_least, false);
  if (Exact(a).open() && Exact(b).open()) Decline("multiplies the number of steps by itself");
  return {a.steps * Exact(b).rest + a.rest * b.steps, a.rest * b.rest, at_least};
}

Size Over(Size a, Size b) {
  if (Exact(b).open() && Exact(a).steps % b.steps == 0 && Times(b, {0, a.steps / b.steps}) == a)
    return {0, a.steps / b.steps};
  if (b.open() || b.rest == 0 || Exact(a).steps % b.rest != 0 || a.rest % b.rest != 0) Refuse();
  return {a.steps / b.rest, a.rest / b.rest};
}

// The least and the greatest value for any T.
std::pair<double, double> Bounds(Size size) {
  const auto at = [&](int64_t steps) {
    const double value = static_cast<double>(size.steps) * static_cast<double>(steps) +
                         static_cast<double>(size.rest);
    return size.at_least ? std::max(value, 0.0) : value;
  };
  const double most = size.at_least ? kEndless : at(kEndless);
  return {std::min(at(1), most), std::max(at(1), most)};
}

// Whether a < b for every T.
bool AlwaysLess(Size a, Size b, bool or_equal = false) {
  const bool apart = (a.open() && b.open()) && !a.at_least && !b.at_least;
  const double gap =
      apart ? Bounds(Plus(b, Times(a, {0, -1}))).first : Bounds(b).first - Bounds(a).second;
  return or_equal ? gap >= 0 : gap > 0;
}

Size Settled(bool yes, bool no) {
  if (!yes && !no) Refuse();
  return {0, yes ? 1 : 0};
}

Size Less(Size a, Size b, bool or_equal) {
  return Settled(AlwaysLess(a, b, or_equal), AlwaysLess(b, a, !or_equal));
}

Size Combine(std::string_view op, Size a, Size b) {
  if (op == "Add") return Plus(a, b);
  if (op == "Sub") return Plus(a, Times(b, {0, -1}));
  if (op == "Mul") return Times(a, b);
  if (op == "Div") return Over(a, b);
  if (op == "Equal") return Settled(a == b && !a.at_least, AlwaysLess(a, b) || AlwaysLess(b, a));
  if (op.starts_with("Less")) return Less(a, b, op.ends_with("Equal"));
  if (op.starts_with("Greater")) return Less(b, a, op.ends_with("Equal"));
  if (!AlwaysLess(a, b, true)) std::swap(a, b);
  if (AlwaysLess(a, b, true)) return op == "Min" ? a : b;
  if (a == Size()) std::swap(a, b);
  if (op != "Max" || b != Size() || a.steps <= 0) Refuse();
  return {a.steps, a.rest, true};  // The length of a slice.
}

// Runs a node that only moves elements, on their places in a table.
Facts Move(Writer& writer, const Node& node, Facts inputs, size_t first, size_t end) {
  const DType type = inputs[first].type;
  Sizes table;
  for (Fact& input : std::span(inputs).subspan(first, end - first)) {
    Sizes places;
    for (const Size& size : input.ToSizes()) {
      places.push_back({0, std::ssize(table)});
      table.push_back(size);
    }
    input = writer.OfSizes(places, DType::kI64, input.shape);
  }
  Facts outputs = writer.Add(node, inputs);
  for (Fact& output : outputs) {
    if (!output.given()) continue;
    if (!output.constant) Refuse();
    Sizes sizes;
    for (const int64_t place : output.ToIntegers()) sizes.push_back(table[place]);
    output = writer.OfSizes(std::move(sizes), type, output.shape);
  }
  return outputs;
}

Fact Broadcast(Writer& writer, const Fact& x, const Shape& shape) {
  if (x.shape == shape) return x;
  return Move(writer, NodeOf("Expand"), {x, writer.Integers(shape)}, 0, 1)[0];
}

Fact Binary(Operation& op) {
  if (op.inputs.size() != 2) Refuse();
  const std::string& name = op.node.op_type();
  const Fact b = Broadcast(op.writer, op.input(1), op.input(0).shape);
  const Fact a = Broadcast(op.writer, op.input(0), b.shape);
  Sizes sizes = a.ToSizes();
  for (auto [size, other] : std::views::zip(sizes, b.ToSizes())) size = Combine(name, size, other);
  const bool compares = !IsAmong(name, "Add Sub Mul Div Min Max");
  return op.writer.OfSizes(std::move(sizes), compares ? DType::kBool : a.type, a.shape);
}

}  // namespace

std::optional<Facts> ComputeSizes(Operation& op) {
  const auto is_known = [](const Fact& x) { return x.as<Sizes>() || x.constant || !x.given(); };
  if (!std::ranges::all_of(op.inputs, is_known) || op.inputs.empty()) return std::nullopt;
  const std::string& name = op.node.op_type();
  const Fact& x = op.input();
  if (IsAmong(name, "Add Sub Mul Div Min Max Equal Less LessOrEqual Greater GreaterOrEqual"))
    return Facts{Binary(op)};
  if (name == "Concat") return Move(op.writer, op.node, op.inputs, 0, op.inputs.size());
  if (name == "Where" && op.inputs.size() == 3) return Move(op.writer, op.node, op.inputs, 1, 3);
  if (!x.as<Sizes>() || IsAmong(name, "ConstantOfShape Range")) return std::nullopt;
  Sizes sizes = x.ToSizes();
  if (name == "Cast") {
    const DType type = TypeOf(static_cast<int32_t>(op.Int("to", 0))).value_or(DType::kOpaque);
    if (!IsIndex(type) && type != DType::kF32) Refuse();
    return Facts{op.writer.OfSizes(std::move(sizes), type, x.shape)};
  }
  if (OnlyMoves(op.node)) return Move(op.writer, op.node, op.inputs, 0, 1);
  if (name == "Neg" || name == "Abs") {
    for (Size& size : sizes) {
      if (name == "Neg" || Less(size, {}, false).rest == 1) size = Times(size, {0, -1});
    }
    return Facts{op.writer.OfSizes(std::move(sizes), x.type, x.shape)};
  }
  if (name != "ReduceProd" || x.rank() != 1 || op.Int("noop_with_empty_axes", 0) != 0) Refuse();
  const Size product = std::ranges::fold_left(sizes, Size{0, 1}, Times);
  return Facts{op.writer.OfSizes({product}, x.type, Shape(op.Int("keepdims", 1) != 0 ? 1 : 0, 1))};
}

}  // namespace rondo::onnx::causal

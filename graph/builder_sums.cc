// Reductions, products and recurrences.
#include <algorithm>
#include <utility>

#include "graph/builder.h"

namespace rondo::graph {
namespace {

// For each axis of a tensor of that rank, whether it is among `axes`.
std::vector<bool> Mark(int64_t rank, std::span<const int64_t> axes) {
  std::vector<bool> marked(rank);
  for (const int64_t axis : axes) {
    if (axis < 0 || axis >= rank) {
      Throw(Code::kInvalidArgument, "a tensor of rank {} has no axis {}", rank, axis);
    }
    marked[axis] = true;
  }
  return marked;
}

Shape Collapsed(Shape shape, const std::vector<bool>& summed) {
  for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = summed[axis] ? 1 : shape[axis];
  return shape;
}

}  // namespace

Value Builder::Sum(Reduction reduction, std::span<const Value> operands,
                   std::span<const int64_t> axes) {
  const Value& x = operands[0];
  const std::vector<bool> summed = Mark(x.rank(), axes);
  const Shape shape = Collapsed(x.shape(), summed);
  const bool places = reduction == Reduction::kArgMax || reduction == Reduction::kArgMin;
  Order order = MemoryOrder(operands), outer, inner;
  for (const int64_t axis : order) (summed[axis] ? inner : outer).push_back(axis);
  if (places) std::ranges::sort(inner);
  std::vector<Value> grouped;
  for (const Value& operand : operands) grouped.push_back(Group(operand, {outer, inner}));
  const int64_t terms = grouped[0].size(1);
  CheckShape({terms});
  if (terms == 0 && Elements(shape) > 0) {
    if (places || reduction == Reduction::kMax || reduction == Reduction::kMin) {
      Throw(Code::kInvalidArgument, "a tensor of shape {} has no {}", ShapeText(x.shape()),
            Name(reduction));
    }
    const int neutral = reduction == Reduction::kProduct ? 1 : 0;
    return Broadcast(x.type == Type::kFloat ? Float(neutral) : Integer(neutral), shape);
  }
  if (terms == 1 && !places) return operands.size() == 1 ? x : Apply(Op::kMul, operands);
  const Type type = places ? Type::kInteger : x.type;
  return Arrange(Add(graph::Reduce{reduction}, type, Elements(shape), grouped), shape, order);
}

Value Builder::Reduce(Reduction reduction, const Value& x, std::span<const int64_t> axes) {
  return Sum(reduction, {&x, 1}, axes);
}

Value Builder::Contract(const Value& a, const Value& b, std::span<const int64_t> axes) {
  if (a.type != b.type) Throw(Code::kInvalidArgument, "a product has operands of two types");
  std::vector<Value> wide = BroadcastAll(std::vector{a, b});
  if (IsConstant(a)) std::swap(wide[0], wide[1]);
  const Value &x = wide[0], &weights = wide[1];
  if (a.type != Type::kFloat || IsConstant(x) || !IsConstant(weights) || x.size() == 0) {
    return Sum(Reduction::kDot, wide, axes);
  }
  const std::vector<bool> summed = Mark(x.rank(), axes);
  Order groups, places, outputs, depth;
  for (const int64_t axis : MemoryOrder({&x, 1})) {
    const bool shared = weights.view.axes[axis].broadcast(), own = x.view.axes[axis].broadcast();
    (summed[axis] ? depth : shared ? places : own ? outputs : groups).push_back(axis);
  }
  const Value operand = Group(x, {groups, places, depth});
  const Value matrix = Group(weights, {groups, outputs, depth});
  // Where an input serves few outputs, it is better to go across the groups.
  if (matrix.size(1) < (matrix.size(0) > 4 ? 4 : 2)) return Sum(Reduction::kDot, wide, axes);
  Product product{matrix.size(0), operand.size(1), matrix.size(1),
                  std::make_shared<std::vector<float>>(ReadFloats(matrix))};
  product.bias.resize(product.groups * product.outputs);
  Order order = depth;
  for (const Order* part : {&places, &groups, &outputs}) {
    order.insert(order.end(), part->begin(), part->end());
  }
  const Shape shape = Collapsed(x.shape(), summed);
  return Arrange(Add(std::move(product), Type::kFloat, Elements(shape), {&operand, 1}), shape,
                 order);
}

std::vector<Value> Builder::Recur(Recurrence layer, const Value& x, std::span<const Value> state) {
  const LayerSpec spec = layer.spec;
  const int64_t ways = std::ssize(*layer.weights);
  if (x.rank() != 3 || x.size(2) != spec.input_size || x.type != Type::kFloat ||
      spec.input_size == 0) {
    Throw(Code::kInvalidArgument, "its input has shape {}; it needs floats [steps, batch, {}]",
          ShapeText(x.shape()), spec.input_size);
  }
  const Shape y = {x.size(0), x.size(1), ways, spec.hidden_size}, h = {ways, y[1], y[3]};
  CheckShape(y);
  const auto fits = [&](const Value& own) { return own.shape() == h && own.type == x.type; };
  if (state.size() != (spec.c_size() > 0 ? 2 : 1) || !std::ranges::all_of(state, fits)) {
    Throw(Code::kInvalidArgument, "its first state needs to be floats {}", ShapeText(h));
  }
  std::vector<Value> values = {x};
  values.insert(values.end(), state.begin(), state.end());
  if (Elements(y) == 0) {
    values[0] = Floats(y, {});
    return values;
  }
  const Value all =
      Add(std::move(layer), Type::kFloat, Elements(y) + std::ssize(state) * Elements(h), values);
  int64_t first = 0;
  for (Value& value : values) {
    const Shape& shape = first == 0 ? y : h;
    value = Reshape(Slice(all, 0, first, Elements(shape)), shape);
    first += Elements(shape);
  }
  return values;
}

}  // namespace rondo::graph

// Reductions, products and recurrences.
#include <algorithm>
#include <ranges>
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

std::vector<Shape> Builder::ResultShapes(const LayerSpec& spec, int64_t ways, const Value& x,
                                         std::span<const Value> state) const {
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
  std::vector shapes(1 + state.size(), h);
  shapes[0] = y;
  return shapes;
}

std::vector<Value> Builder::Recur(Recurrence layer, const Value& x, std::span<const Value> state) {
  const std::vector<Shape> shapes = ResultShapes(layer.spec, std::ssize(*layer.weights), x, state);
  std::vector<Value> values = {x};
  values.insert(values.end(), state.begin(), state.end());
  if (x.size() == 0) {
    values[0] = Floats(shapes[0], {});
    return values;
  }
  const Value all = Add(std::move(layer), Type::kFloat,
                        Elements(shapes[0]) + std::ssize(state) * Elements(shapes[1]), values);
  int64_t first = 0;
  for (auto [value, shape] : std::views::zip(values, shapes)) {
    value = Reshape(Slice(all, 0, first, Elements(shape)), shape);
    first += Elements(shape);
  }
  return values;
}

std::vector<Value> Builder::Recur(const LayerSpec& spec, const Value& x,
                                  std::span<const Value> state, std::span<const Value> weights) {
  const std::vector<Shape> shapes = ResultShapes(spec, weights[0].size(0), x, state);
  std::vector<Value> values = {x};
  values.insert(values.end(), state.begin(), state.end());
  if (x.size() == 0) {
    values[0] = Floats(shapes[0], {});
    return values;
  }
  values.insert(values.end(), weights.begin(), weights.end());
  return AddWithResults(TrainedRecurrence{spec}, shapes, values);
}

std::vector<Value> Builder::RecurBackward(const Value& y, std::span<const Value> gradients,
                                          bool of_weights) {
  const Node& layer = scopes_[y.depth].graph.nodes[NodeOf(y).operands[0].node];
  std::vector<Shape> shapes;
  shapes.reserve(layer.operands.size());
  for (const View& operand : layer.operands) shapes.push_back(operand.shape());
  if (!of_weights) shapes.resize(gradients.size());
  std::vector<Value> operands = {y};
  operands.insert(operands.end(), gradients.begin(), gradients.end());
  return AddWithResults(RecurrenceGradient{of_weights}, shapes, operands);
}

}  // namespace rondo::graph

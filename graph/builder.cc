// Nodes, constants, changes of layout and maps.
#include "graph/builder.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <ranges>
#include <set>
#include <utility>

#include "graph/interpreter.h"

namespace rondo::graph {
namespace {

// Of a view, which may repeat its elements. Products of sizes stay far from overflowing.
constexpr double kMostViewed = 0x1p52;

// Zero for an axis that does not move through memory.
int64_t StrideOf(const Layout& axis) {
  for (auto mode = axis.modes().rbegin(); mode != axis.modes().rend(); ++mode) {
    if (mode->stride != 0) return std::abs(mode->stride);
  }
  return 0;
}

void CheckAxis(const Value& x, int64_t axis) {
  if (axis >= 0 && axis < x.rank()) return;
  Throw(Code::kInvalidArgument, "a tensor of shape {} has no axis {}", ShapeText(x.shape()), axis);
}

template <typename T>
std::vector<T> Pick(const std::vector<T>& all, const View& view) {
  std::vector<T> picked;
  picked.reserve(view.size());
  for (const int64_t offset : view.Offsets()) picked.push_back(all[offset]);
  return picked;
}

void CheckOperands(Op op, std::span<const Value> operands) {
  bool sound = std::ssize(operands) == Arity(op);
  for (size_t index = 0; sound && index < operands.size(); ++index) {
    const bool floats = (op >= Op::kRelu && op <= Op::kToInteger) ||
                        (op >= Op::kLeakyRelu && op <= Op::kRandom) ||
                        (op == Op::kSelect && index == 0);
    const bool integers = op == Op::kToFloat || (op >= Op::kBitAnd && op <= Op::kIndex);
    sound = operands[index].type == (floats     ? Type::kFloat
                                     : integers ? Type::kInteger
                                                : operands.back().type);
  }
  if (!sound) Throw(Code::kInvalidArgument, "{} takes no operands of these types", Name(op));
}

}  // namespace

Shape CommonModes(std::span<const Layout> layouts) {
  std::set<int64_t> blocks = {1};  // The elements in each mode and those within it.
  for (const Layout& layout : layouts) {
    int64_t block = 1;
    for (const Layout::Mode& mode : layout.modes() | std::views::reverse) {
      block *= mode.size;
      const auto nests = [&](int64_t other) { return other % block == 0 || block % other == 0; };
      if (std::ranges::all_of(blocks, nests)) blocks.insert(block);
    }
  }
  Shape shape;
  for (const auto [inner, outer] : blocks | std::views::pairwise)
    shape.insert(shape.begin(), outer / inner);
  return shape;
}

Builder::Builder() : Builder(Limits()) {}

Builder::Builder(Limits limits) : limits_(limits), scopes_(1) {}

void Builder::CheckShape(const Shape& shape) const {
  double elements = 1;
  for (const int64_t size : shape) {
    if (size < 0) Throw(Code::kInvalidArgument, "a shape, {}, is negative", ShapeText(shape));
    elements *= static_cast<double>(std::max<int64_t>(size, 1));
    if (size > limits_.elements || elements > kMostViewed) {
      Throw(Code::kResourceExhausted, "a tensor of shape {} is too large; the limit is {} values",
            ShapeText(shape), limits_.elements);
    }
  }
}

void Builder::CountFolded(int64_t bytes, int64_t work) {
  if (bytes > limits_.folded_bytes - folded_bytes_ || work > limits_.folded_work - folded_work_) {
    Throw(Code::kResourceExhausted,
          "computing the graph's constants takes more than {} bytes or {} operations",
          limits_.folded_bytes, limits_.folded_work);
  }
  folded_bytes_ += bytes;
  folded_work_ += work;
}

Value Builder::Append(int32_t depth, Node node) {
  if (++nodes_ > limits_.nodes) {
    Throw(Code::kResourceExhausted, "the graph has more than {} nodes", limits_.nodes);
  }
  std::vector<Node>& nodes = scopes_[depth].graph.nodes;
  Value value{{static_cast<NodeId>(nodes.size()), 0, {Layout(node.size, 1)}}, node.type, depth};
  nodes.push_back(std::move(node));
  return value;
}

const Node& Builder::NodeOf(const Value& value) const {
  return scopes_.at(value.depth).graph.nodes.at(value.view.node);
}

Value Builder::Add(Node::Kind kind, Type type, int64_t size, std::span<const Value> operands) {
  CheckShape({size});
  if (size == 0) return type == Type::kFloat ? Floats({0}, {}) : Integers({0}, {});
  Node node{std::move(kind), type, size, {}, origin_};
  int32_t depth = 0;
  for (const Value& operand : operands) depth = std::max(depth, operand.depth);
  for (const Value& operand : operands) node.operands.push_back(ViewAt(depth, operand));
  if (!std::ranges::all_of(operands, [&](const Value& at) { return IsConstant(at); })) {
    return Append(depth, std::move(node));
  }
  return Folded(node, operands, std::vector{type})[0];
}

std::vector<Value> Builder::AddWithResults(Node::Kind kind, std::span<const Shape> shapes,
                                           std::span<const Value> operands) {
  Node node{std::move(kind), Type::kFloat, 0, {}, origin_};
  const int32_t depth = std::ranges::max(operands | std::views::transform(&Value::depth));
  for (const Value& operand : operands) node.operands.push_back(ViewAt(depth, operand));
  const View whole{Append(depth, std::move(node)).view.node};
  std::vector<Value> results;
  for (const Shape& shape : shapes) {
    CheckShape({Elements(shape)});
    const ResultOf result{static_cast<int32_t>(results.size())};
    results.push_back(
        Reshape(Append(depth, {result, Type::kFloat, Elements(shape), {whole}}), shape));
  }
  return results;
}

std::vector<Value> Builder::Folded(const Node& node, std::span<const Value> operands,
                                   std::span<const Type> types) {
  // It holds each operand, its offsets and the result, in eight bytes an element.
  constexpr int64_t kBytesPerElement = 32;
  CountFolded(node.size * kBytesPerElement, Work(node));
  folded_bytes_ -= node.size * (kBytesPerElement - SizeOf(node.type));
  std::vector<const Node*> constants;
  for (const Value& operand : operands) constants.push_back(&NodeOf(operand));
  const Result<std::vector<Scalars>> results = Fold(node, constants);
  if (!results) throw BuildError{results.error()};
  std::vector<Value> values;
  for (size_t index = 0; index < types.size(); ++index) {
    const auto own = std::make_shared<Constant::Values>();
    for (const Scalar value : (*results)[index]) {
      types[index] == Type::kFloat ? own->floats.push_back(static_cast<float>(value.real))
                                   : own->integers.push_back(value.integer);
    }
    values.push_back(Shared({std::ssize((*results)[index])}, types[index], own));
  }
  return values;
}

Value Builder::AddInput(Port port) {
  CheckShape(port.shape);
  CheckShape({Elements(port.shape)});
  const auto depth = static_cast<int32_t>(scopes_.size() - 1);
  std::vector<Port>& ports = scopes_[depth].graph.inputs;
  const Input input{static_cast<int32_t>(ports.size())};
  const Port& own = ports.emplace_back(std::move(port));
  return Reshape(Append(depth, {input, TypeOf(own.type), Elements(own.shape)}), own.shape);
}

void Builder::AddOutput(std::string name, DType type, const Value& value) {
  if (TypeOf(type) != value.type) Throw(Code::kInvalidArgument, "an output has another type");
  CheckShape({value.size()});
  View view = ViewAt(static_cast<int32_t>(scopes_.size() - 1), value);
  scopes_.back().graph.outputs.push_back({std::move(name), type, value.shape()});
  scopes_.back().graph.results.push_back(std::move(view));
}

Graph Builder::Finish() && {
  Prune(scopes_[0].graph);
  return std::move(scopes_[0].graph);
}

Value Builder::Floats(const Shape& shape, std::vector<float> values) {
  return Shared(shape, Type::kFloat, std::make_shared<Constant::Values>(std::move(values)));
}

Value Builder::Integers(const Shape& shape, std::vector<int64_t> values) {
  return Shared(shape, Type::kInteger,
                std::make_shared<Constant::Values>(std::vector<float>(), std::move(values)));
}

Value Builder::Shared(const Shape& shape, Type type,
                      std::shared_ptr<const Constant::Values> values) {
  const int64_t size =
      type == Type::kFloat ? std::ssize(values->floats) : std::ssize(values->integers);
  return Reshape(Append(0, {Constant{std::move(values)}, type, size}), shape);
}

bool Builder::IsConstant(const Value& value) const { return NodeOf(value).as<Constant>(); }

const Constant::Values& Builder::ValuesOf(const Value& value, Type type) {
  if (!IsConstant(value) || value.type != type) {
    Throw(Code::kInvalidArgument, "it needs constant {}",
          type == Type::kFloat ? "floats" : "integers");
  }
  CountFolded(value.size() * SizeOf(type), value.size());
  return *NodeOf(value).as<Constant>()->values;
}

std::vector<float> Builder::ReadFloats(const Value& value) {
  return Pick(ValuesOf(value, Type::kFloat).floats, value.view);
}

std::vector<int64_t> Builder::ReadIntegers(const Value& value) {
  return Pick(ValuesOf(value, Type::kInteger).integers, value.view);
}

Value Builder::Copy(const Value& x) {
  const Value flat{{x.view.node, x.view.offset, {x.view.flat()}}, x.type, x.depth};
  Value copy = Add(Map{Op::kCopy}, x.type, x.size(), {&flat, 1});
  copy.view.axes = RowMajor(x.shape());
  return copy;
}

Value Builder::Select(const Value& x, const View& view) {
  if (view.size() == 0) return {{x.view.node, 0, view.axes}, x.type, x.depth};
  const Layout flat = x.view.flat();
  std::optional<std::vector<Layout>> axes = flat.Select(view.offset, view.axes);
  if (!axes) return Select(Copy(x), view);
  return {{x.view.node, x.view.offset + flat.At(view.offset), *std::move(axes)}, x.type, x.depth};
}

Value Builder::Reshape(const Value& x, const Shape& shape) {
  CheckShape(shape);
  if (Elements(shape) != x.size()) {
    Throw(Code::kInvalidArgument, "a tensor of shape {} cannot take the shape {}",
          ShapeText(x.shape()), ShapeText(shape));
  }
  return Select(x, {0, 0, RowMajor(shape)});
}

Value Builder::Transpose(const Value& x, std::span<const int64_t> order) {
  Order all(x.rank());
  std::iota(all.begin(), all.end(), 0);
  if (!std::ranges::is_permutation(order, all)) {
    Throw(Code::kInvalidArgument, "{} is no order of the axes of {}",
          ShapeText({order.begin(), order.end()}), ShapeText(x.shape()));
  }
  Value turned = x;
  for (int64_t axis = 0; axis < x.rank(); ++axis) turned.view.axes[axis] = x.view.axes[order[axis]];
  return turned;
}

Value Builder::Broadcast(const Value& x, const Shape& shape) {
  CheckShape(shape);
  Value wide = x;
  const int64_t added = std::ssize(shape) - x.rank();
  wide.view.axes.insert(wide.view.axes.begin(), std::max<int64_t>(added, 0), Layout());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (wide.view.axes[axis].size() == 1) wide.view.axes[axis] = Layout(shape[axis], 0);
  }
  if (wide.shape() == shape) return wide;
  Throw(Code::kInvalidArgument, "a tensor of shape {} cannot be broadcast to {}",
        ShapeText(x.shape()), ShapeText(shape));
}

std::vector<Value> Builder::BroadcastAll(std::span<const Value> values) {
  Shape shape;
  for (const Value& value : values) {
    const int64_t rank = std::max(value.rank(), std::ssize(shape));
    shape.insert(shape.begin(), rank - std::ssize(shape), 1);
    for (int64_t axis = 0; axis < value.rank(); ++axis) {
      int64_t& size = shape[rank - value.rank() + axis];
      if (size == 1) size = value.size(axis);
    }
  }
  std::vector<Value> wide;
  for (const Value& value : values) wide.push_back(Broadcast(value, shape));
  return wide;
}

Value Builder::Along(const Value& x, int64_t axis, int64_t first, std::span<const Layout> indices) {
  Value part = x;
  std::optional<std::vector<Layout>> axes = std::vector(indices.begin(), indices.end());
  if (x.size() > 0 && Layout::Merge(indices).size() > 0) {
    axes = x.view.axes[axis].Select(first, indices);
    if (!axes) return Along(Copy(x), axis, first, indices);
    part.view.offset += x.view.axes[axis].At(first);
  }
  part.view.axes.insert(part.view.axes.erase(part.view.axes.begin() + axis), axes->begin(),
                        axes->end());
  CheckShape(part.shape());
  return part;
}

Value Builder::Slice(const Value& x, int64_t axis, int64_t first, int64_t count, int64_t step) {
  CheckAxis(x, axis);
  CheckShape({count});
  if (count <= 1) step = 1;
  const auto within = [&](int64_t index) { return index >= 0 && index < x.size(axis); };
  if (count > 0 && (!within(first) || step < -x.size(axis) || step > x.size(axis) ||
                    !within(first + (count - 1) * step))) {
    Throw(Code::kInvalidArgument, "a slice leaves axis {} of {}", axis, ShapeText(x.shape()));
  }
  return Along(x, axis, first, std::vector{Layout(count, step)});
}

Value Builder::Windows(const Value& x, int64_t axis, int64_t count, int64_t stride, int64_t taps,
                       int64_t dilation) {
  CheckAxis(x, axis);
  CheckShape({count, taps});
  CheckShape({stride, dilation});
  if (count * taps > 0 && (count - 1) * stride + (taps - 1) * dilation >= x.size(axis)) {
    Throw(Code::kInvalidArgument, "a window leaves axis {} of {}", axis, ShapeText(x.shape()));
  }
  return Along(x, axis, 0, std::vector{Layout(count, stride), Layout(taps, dilation)});
}

Builder::Order Builder::MemoryOrder(std::span<const Value> values) {
  std::vector<const Value*> by_size;
  for (const Value& value : values) by_size.push_back(&value);
  std::ranges::stable_sort(by_size, std::greater(),
                           [](const Value* value) { return value->view.flat().distinct(); });
  // Above zero where `a` lies outside `b`, by the largest value that moves along both.
  const auto compare = [&](int64_t a, int64_t b) -> int64_t {
    for (const Value* value : by_size) {
      const int64_t own = StrideOf(value->view.axes[a]), other = StrideOf(value->view.axes[b]);
      if (own != 0 && other != 0 && own != other) return own - other;
    }
    return 0;
  };
  Order order;
  for (int64_t axis = 0; axis < values[0].rank(); ++axis) {
    size_t place = order.size();
    for (size_t at = order.size(); at > 0 && compare(axis, order[at - 1]) >= 0; --at) {
      if (compare(axis, order[at - 1]) > 0) place = at - 1;
    }
    order.insert(order.begin() + static_cast<ptrdiff_t>(place), axis);
  }
  return order;
}

Value Builder::Arrange(const Value& flat, const Shape& shape, const Order& order) {
  Shape ordered;
  Order inverse(order.size());
  for (const int64_t axis : order) {
    inverse[axis] = std::ssize(ordered);
    ordered.push_back(shape[axis]);
  }
  return Transpose(Reshape(flat, ordered), inverse);
}

Value Builder::Group(const Value& x, std::initializer_list<Order> groups) {
  Value grouped{{x.view.node, x.view.offset}, x.type, x.depth};
  for (const Order& group : groups) {
    std::vector<Layout> axes;
    for (const int64_t axis : group) axes.push_back(x.view.axes[axis]);
    grouped.view.axes.push_back(Layout::Merge(axes));
  }
  return grouped;
}

Value Builder::Concat(std::span<const Value> parts, int64_t axis) {
  if (parts.empty()) Throw(Code::kInvalidArgument, "there is nothing to join");
  CheckAxis(parts[0], axis);
  Shape shape = parts[0].shape();
  std::vector<Value> filled;
  int64_t length = 0;
  for (const Value& part : parts) {
    if (part.rank() == parts[0].rank()) length += shape[axis] = part.size(axis);
    if (part.shape() != shape || part.type != parts[0].type) {
      Throw(Code::kInvalidArgument, "tensors of shapes {} and {} cannot be joined along axis {}",
            ShapeText(parts[0].shape()), ShapeText(part.shape()), axis);
    }
    if (part.size() > 0) filled.push_back(part);
  }
  shape[axis] = length;
  CheckShape(shape);
  if (filled.empty()) return Reshape(parts[0], shape);
  if (filled.size() == 1) return filled[0];
  const Order order = MemoryOrder(filled);
  const Value whole = Arrange({{0, 0, {Layout(Elements(shape), 1)}}}, shape, order);
  Join join;
  int64_t first = 0;
  for (Value& part : filled) {
    const View place = Group(Slice(whole, axis, first, part.size(axis)), {order}).view;
    join.parts.push_back({place.offset, place.axes[0]});
    first += part.size(axis);
    part = Group(part, {order});
  }
  return Arrange(Add(std::move(join), parts[0].type, Elements(shape), filled), shape, order);
}

Value Builder::Take(const Value& x, int64_t axis, const Value& indices) {
  CheckAxis(x, axis);
  const Shape own = indices.shape();
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + axis), own.begin(), own.end());
  CheckShape(shape);
  if (x.size(axis) == 0 && indices.size() > 0) throw BuildError{FaultIn(Op::kIndex, origin_)};
  if (Elements(shape) == 0) return Reshape(Add(Gather{}, x.type, 0, {}), shape);
  Value checked = Apply(Op::kIndex, indices, Integer(x.size(axis)));
  if (IsConstant(checked)) {
    const std::vector<int64_t> known = ReadIntegers(checked);
    if (const std::optional<Layout> even = Layout::Fit(known)) {
      return Reshape(Along(x, axis, known[0], {&*even, 1}), shape);
    }
  }
  const Value source = x.view.axes[axis].modes().size() > 1 ? Copy(x) : x;
  // Both get the result's axes. The table does not move along those of the indices.
  Value table = source;
  auto& axes = table.view.axes;
  axes.insert(axes.erase(axes.begin() + axis), own.size(), Layout());
  table.view.axes = {source.view.axes[axis], Broadcast(table, shape).view.flat()};
  checked.view.axes.resize(own.size() + x.rank() - axis - 1);
  checked.view.axes = {Broadcast(checked, shape).view.flat()};
  return Reshape(Add(Gather{}, x.type, Elements(shape), std::vector{table, checked}), shape);
}

Value Builder::Apply(Op op, std::span<const Value> operands) {
  CheckOperands(op, operands);
  if (op == Op::kCopy) return operands[0];
  std::vector<Value> wide = BroadcastAll(operands);
  const Shape shape = wide[0].shape();
  // An axis along which no operand moves is computed once.
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto stays = [&](const Value& value) { return value.view.axes[axis].broadcast(); };
    if (shape[axis] == 0 || !std::ranges::all_of(wide, stays)) continue;
    for (Value& value : wide) value.view.axes[axis] = Layout();
  }
  const Shape computed = wide[0].shape();
  const Order order = MemoryOrder(wide);
  for (Value& value : wide) value = Group(value, {order});
  const Value flat = Add(Map{op}, ResultType(op, wide.back().type), Elements(computed), wide);
  return Broadcast(Arrange(flat, computed, order), shape);
}

}  // namespace rondo::graph

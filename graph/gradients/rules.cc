#include "graph/gradients/rules.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>
#include <utility>

namespace rondo::graph {
namespace {

using Order = Builder::Order;

constexpr std::array<int64_t, 1> kTerms = {1};

// The derivatives of a product of terms [size, terms], of which some may be zero.
Value OtherFactors(Builder& b, const Value& x) {
  const Value none = b.Float(0), is_zero = b.Apply(Op::kEqual, x, none);
  const Value nonzero = b.Apply(Op::kSelect, is_zero, b.Float(1), x);
  const Value others = b.Apply(Op::kDiv, b.Reduce(Reduction::kProduct, nonzero, kTerms), nonzero);
  const Value alone = b.Apply(Op::kEqual, b.Reduce(Reduction::kSum, is_zero, kTerms), is_zero);
  return b.Apply(Op::kSelect, alone, others, none);
}

Contribution OfReduce(const Derivation& d, Reduction reduction, size_t operand) {
  Builder& b = d.b;
  const Shape shape = d.node.operands[0].shape(), column = {d.node.size, 1};
  Value gradient = b.Reshape(d.gradient, column);
  std::optional<Value> factor;
  if (reduction == Reduction::kDot) factor = d.operand(1 - operand);
  if (reduction == Reduction::kProduct) factor = OtherFactors(b, d.operand(0));
  if (reduction == Reduction::kMax || reduction == Reduction::kMin) {
    // Equal extremes share it.
    factor = b.Apply(Op::kEqual, d.operand(0), b.Reshape(d.value(), column));
    gradient = b.Apply(Op::kDiv, gradient, b.Reduce(Reduction::kSum, *factor, kTerms));
  }
  return {b.Broadcast(gradient, shape), factor};
}

void DeriveProduct(const Derivation& d, const Product& product) {
  Builder& b = d.b;
  if (d.node.operands.size() > 1 || product.activation != Op::kCopy)
    Throw(Code::kInternal, "a fused product has no gradient");
  View view = d.node.operands[0];
  view.axes.emplace_back(product.outputs, 0);
  const Value gradient =
      b.Reshape(d.gradient, {product.places, product.groups, 1, product.outputs});
  const Value weights =
      b.Floats({product.groups, 1, product.outputs, product.depth()}, *product.weights);
  d.add(view, {b.Broadcast(b.Transpose(gradient, Order{1, 0, 2, 3}), view.shape()),
               b.Broadcast(b.Transpose(weights, Order{0, 1, 3, 2}), view.shape())});
}

// Sums the rows of `values` [count, width] by their indices [count]. Where those are known, each
// entry reads a list of its own rows, which is filled up with one of zeros.
Value SumByIndex(Builder& b, const Value& values, const Value& indices, int64_t entries) {
  constexpr int64_t kMostFilling = 4;
  const int64_t count = values.size(0), width = values.size(1);
  if (b.IsConstant(indices)) {
    const std::vector<int64_t> known = b.ReadIntegers(indices);
    std::vector<int64_t> lengths(entries);
    int64_t longest = 0;
    for (const int64_t entry : known) longest = std::max(longest, ++lengths[entry]);
    if (entries * longest <= kMostFilling * (entries + count)) {
      std::vector<int64_t> lists(entries * longest, count);
      for (const auto [row, entry] : std::views::enumerate(known))
        lists[entry * longest + --lengths[entry]] = row;
      const Value filled = b.Concat(std::array{values, b.Broadcast(b.Float(0), {1, width})}, 0);
      return b.Reduce(Reduction::kSum,
                      b.Take(filled, 0, b.Integers({entries, longest}, std::move(lists))), kTerms);
    }
  }
  return b.Add(Scatter(), Type::kFloat, entries * width, std::array{values, indices});
}

void DeriveGather(const Derivation& d) {
  Builder& b = d.b;
  const View& table = d.node.operands[0];
  const Shape shape =
      CommonModes(std::array{table.axes[1], d.operand(1).view.flat(), d.gradient.view.flat()});
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the shape has the modes of that axis.
  const Value places{{0, 0, table.axes[1].Select(0, RowMajor(shape)).value()}};
  const Value indices = b.Reshape(d.operand(1), shape);
  // Along these, the indices move alone, the table moves alone, and both move.
  Order count, width, tables;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    (places.view.axes[axis].broadcast()    ? count
     : indices.view.axes[axis].broadcast() ? width
                                           : tables)
        .push_back(axis);
  }
  const Value own = Builder::Group(indices, {tables, count});
  const int64_t entries = table.axes[0].size();
  std::vector<int64_t> firsts(own.size(0));
  for (auto [index, first] : std::views::enumerate(firsts)) first = index * entries;
  const Value among_all = b.Apply(Op::kAdd, own, b.Integers({own.size(0), 1}, std::move(firsts)));
  const Value rows = Builder::Group(b.Reshape(d.gradient, shape), {tables, count, width});
  const Value sums = SumByIndex(b, b.Reshape(rows, {own.size(), rows.size(2)}),
                                b.Reshape(among_all, {own.size()}), own.size(0) * entries);
  const std::vector<Layout> outer = Builder::Group(places, {tables, width}).view.axes;
  d.add({table.node, table.offset, {outer[0], table.axes[0], outer[1]}}, {sums});
}

}  // namespace

void Derive(const Derivation& derivation, size_t operand) {
  const Node& node = derivation.node;
  if (node.as<Map>()) return DeriveMap(derivation, operand);
  if (node.as<Gather>()) return DeriveGather(derivation);
  if (const auto* product = node.as<Product>()) return DeriveProduct(derivation, *product);
  if (const auto* reduce = node.as<Reduce>())
    return derivation.add(node.operands[operand], OfReduce(derivation, reduce->reduction, operand));
  const auto* join = node.as<Join>();
  if (join == nullptr) Throw(Code::kInternal, "{} has no gradient", node.origin);
  const Join::Part& part = join->parts[operand];
  derivation.add(node.operands[operand],
                 {derivation.b.Select(derivation.gradient, {0, part.offset, {part.layout}})});
}

}  // namespace rondo::graph

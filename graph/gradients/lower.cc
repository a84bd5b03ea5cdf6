#include "graph/gradients/lower.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <utility>

namespace rondo::graph {
namespace {

using Order = Builder::Order;

Order Joined(std::initializer_list<Order> parts) {
  Order all;
  for (const Order& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

// Those axes, from the outermost in the value's memory to the innermost.
Order ByMemory(const Value& x, const Order& axes) {
  Order order = Builder::MemoryOrder({&x, 1});
  std::erase_if(order, [&](int64_t axis) { return !std::ranges::contains(axes, axis); });
  return order;
}

// The elements that lie side by side at the end of an axis.
int64_t RunOf(const Layout& axis) {
  return axis.modes().empty() || axis.modes().back().stride != 1 ? 1 : axis.modes().back().size;
}

// Of making a matrix of [groups, rows, depth]. Short runs are slow to copy.
double CopyingCost(const Value& x) {
  if (IsMatrix(x.view)) return 0;
  const int64_t run = std::max(RunOf(x.view.axes[1]), RunOf(x.view.axes[2]));
  return static_cast<double>(x.size()) * (1 + 4 / static_cast<double>(run));
}

Value AsMatrix(Builder& b, const Value& x) {
  if (IsMatrix(x.view)) return x;
  if (RunOf(x.view.axes[2]) >= RunOf(x.view.axes[1])) return b.Copy(x);
  return b.Transpose(b.Copy(b.Transpose(x, Order{0, 2, 1})), Order{0, 2, 1});
}

// A dot product with an axis for each mode. Its columns have the innermost axis of its value.
class DotProduct {
 public:
  DotProduct(Builder& builder, std::span<const Value> operands) : b_(builder) {
    const auto common = [&](size_t axis) {
      return CommonModes(std::array{operands[0].view.axes[axis], operands[1].view.axes[axis]});
    };
    shape_ = common(0);
    const Shape all = Joined({shape_, common(1)});
    left_ = b_.Reshape(operands[0], all);
    right_ = b_.Reshape(operands[1], all);
    if (!shape_.empty() && right_.view.axes[shape_.size() - 1].broadcast())
      std::swap(left_, right_);
    for (int64_t axis = 0; axis < std::ssize(all); ++axis) {
      const bool left = !left_.view.axes[axis].broadcast(),
                 right = !right_.view.axes[axis].broadcast();
      (axis >= std::ssize(shape_) ? depth_
       : !right                   ? rows_
       : !left                    ? columns_
                                  : groups_)
          .push_back(axis);
    }
  }

  // Of one group. Zero where nothing is read twice.
  int64_t Work() const {
    if (rows_.empty() && columns_.empty()) return 0;
    return Builder::Group(left_, {rows_, columns_, depth_}).size();
  }

  // Takes the orders of axes that need the least copying.
  Value Multiply() const {
    double least = std::numeric_limits<double>::infinity();
    std::array<Value, 2> factors;
    Order order;
    for (const Order& depth : {ByMemory(left_, depth_), ByMemory(right_, depth_)}) {
      for (const Order& rows : {rows_, ByMemory(left_, rows_)}) {
        for (const Order& columns : {columns_, ByMemory(right_, columns_)}) {
          const std::array own = {Builder::Group(left_, {groups_, rows, depth}),
                                  Builder::Group(right_, {groups_, columns, depth})};
          const bool scattered = !columns.empty() && columns.back() != columns_.back();
          const double cost = CopyingCost(own[0]) + CopyingCost(own[1]) +
                              (scattered ? 4 * static_cast<double>(Elements(shape_)) : 0);
          if (cost >= least) continue;
          least = cost;
          factors = own;
          order = Joined({groups_, rows, columns});
        }
      }
    }
    for (Value& factor : factors) factor = AsMatrix(b_, factor);
    return b_.Arrange(b_.Add(MatrixProduct(), Type::kFloat, Elements(shape_), factors), shape_,
                      order);
  }

 private:
  Builder& b_;
  Shape shape_;  // Of its value.
  Value left_, right_;
  Order groups_, rows_, columns_, depth_;
};

// The first stage sums blocks of terms, and the second those sums.
std::vector<Value> SplitSum(Builder& b, const Node& node, std::span<const Value> operands) {
  constexpr int64_t kLeastTerms = 512, kFewestInBlock = 8, kMostInBlock = 32,
                    kEnoughOutputs = 1 << 15;
  const int64_t terms = operands[0].size(1);
  if (terms < kLeastTerms || node.size >= kEnoughOutputs ||
      (RunOf(operands[0].view.axes[1]) >= kMostInBlock && node.size >= 128)) {
    return {};
  }
  for (int64_t block = kMostInBlock; block >= kFewestInBlock; --block) {
    const auto splits = [&](const Value& x) {
      return x.view.axes[1].Split(terms / block).has_value();
    };
    if (terms % block != 0 || !std::ranges::all_of(operands, splits)) continue;
    std::vector<Value> blocks;
    for (const Value& operand : operands) {
      const Value apart = b.Reshape(operand, {node.size, block, terms / block});
      blocks.push_back(RunOf(operands[0].view.axes[1]) > 1 ? Builder::Group(apart, {{0, 2}, {1}})
                                                           : Builder::Group(apart, {{2, 0}, {1}}));
    }
    const Value sums = b.Add(node.kind, node.type, node.size * terms / block, blocks);
    const Order order = RunOf(operands[0].view.axes[1]) > 1 ? Order{0, 1} : Order{1, 0};
    return {
        b.Reduce(Reduction::kSum, b.Arrange(sums, {node.size, terms / block}, order), Order{1})};
  }
  return {};
}

}  // namespace

Builder::Rule LoweringRule(Builder& builder, const LoweringOptions& options) {
  return
      [&builder, options](const Node& node, std::span<const Value> operands) -> std::vector<Value> {
        if (const auto* map = node.as<Map>(); map != nullptr && map->op == Op::kDetach)
          return {operands[0]};
        const auto* reduce = node.as<Reduce>();
        if (reduce == nullptr || node.type != Type::kFloat) return {};
        const bool dot = reduce->reduction == Reduction::kDot;
        if (dot && Work(node) >= options.least_product) {
          const DotProduct product(builder, operands);
          if (product.Work() >= options.least_product) return {product.Multiply()};
        }
        if (!options.splits_sums || (!dot && reduce->reduction != Reduction::kSum)) return {};
        return SplitSum(builder, node, operands);
      };
}

}  // namespace rondo::graph

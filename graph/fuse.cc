#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "graph/passes.h"

namespace rondo::graph {
namespace {

// Larger values are not searched for a constant that is the same in every place.
constexpr int64_t kMostCompared = 1 << 26;

class Fuser {
 public:
  explicit Fuser(Graph& graph) : graph_(graph), uses_(CountUses(graph)) {}

  void Fuse(Node& node) {
    const auto* map = node.as<Map>();
    if (map == nullptr) return;
    const Op op = map->op;
    const size_t sides = op == Op::kAdd || op == Op::kMul ? 2 : 1;
    for (size_t side = 0; side < sides; ++side) {
      if (Open(node.operands[side]) == nullptr) continue;
      Node fused = graph_.nodes[node.operands[side].node];
      if (!Absorb(op, node.operands[node.operands.size() - 1 - side], fused)) continue;
      node = std::move(fused);
      return;
    }
  }

 private:
  // The product that the view shows whole, if nothing else reads it and it has no activation yet.
  const Product* Open(const View& view) const {
    const Node& node = graph_.nodes[view.node];
    const auto* product = node.as<Product>();
    const bool open = product && product->activation == Op::kCopy && uses_[view.node] == 1;
    return open && view.Shows(node.size) ? product : nullptr;
  }

  // A value for each group and output, where the view is a constant that is the same in all places.
  std::optional<std::vector<float>> ByOutput(const View& view, const Product& product) const {
    const auto* constant = graph_.nodes[view.node].as<Constant>();
    if (constant == nullptr || view.size() > kMostCompared) return std::nullopt;
    const auto parts = view.flat().Split(product.groups * product.outputs);
    if (!parts || !parts->first.broadcast()) return std::nullopt;
    std::vector<float> values;
    for (const int64_t offset : parts->second.Offsets()) {
      values.push_back(constant->values->floats[view.offset + offset]);
    }
    return values;
  }

  bool Absorb(Op op, const View& other, Node& node) const {
    auto& product = std::get<Product>(node.kind);
    if (op == Op::kRelu || op == Op::kSigmoid || op == Op::kTanh) {
      product.activation = op;
      return true;
    }
    if (op == Op::kAdd && Open(other)) return AddProduct(graph_.nodes[other.node], node);
    const std::optional<std::vector<float>> values = ByOutput(other, product);
    if (!values) return false;
    if (op == Op::kMul) return Scale(*values, product);
    if (op == Op::kAdd || op == Op::kSub) {
      for (size_t at = 0; at < values->size(); ++at) {
        product.bias[at] += op == Op::kAdd ? (*values)[at] : -(*values)[at];
      }
      return true;
    }
    product.activation = op;
    product.parameter = values->front();
    return (op == Op::kLeakyRelu || op == Op::kElu) &&
           std::ranges::count(*values, product.parameter) == std::ssize(*values);
  }

  static bool Scale(const std::vector<float>& factors, Product& product) {
    // Past this range a weight could overflow, or vanish, where the sum would not.
    const auto moderate = [](float factor) {
      return std::abs(factor) > 0x1p-30 && std::abs(factor) < 0x1p30;
    };
    if (!std::ranges::all_of(factors, moderate)) return false;
    const auto weights = std::make_shared<std::vector<float>>(*product.weights);
    const size_t depth = weights->size() / factors.size();
    for (size_t row = 0; row < factors.size(); ++row) {
      product.bias[row] *= factors[row];
      for (size_t at = 0; at < depth; ++at) (*weights)[row * depth + at] *= factors[row];
    }
    product.weights = weights;
    return true;
  }

  static bool AddProduct(const Node& other, Node& node) {
    auto& product = std::get<Product>(node.kind);
    const auto& added = std::get<Product>(other.kind);
    if (added.groups != product.groups || added.outputs != product.outputs ||
        node.operands.size() + other.operands.size() > Product::kMostOperands) {
      return false;
    }
    const auto weights = std::make_shared<std::vector<float>>();
    for (size_t row = 0; row < product.bias.size(); ++row) {
      for (const Product* part : {static_cast<const Product*>(&product), &added}) {
        const float* first = part->weights->data() + row * part->depth();
        weights->insert(weights->end(), first, first + part->depth());
      }
      product.bias[row] += added.bias[row];
    }
    product.weights = weights;
    node.operands.insert(node.operands.end(), other.operands.begin(), other.operands.end());
    return true;
  }

  Graph& graph_;
  std::vector<int32_t> uses_;
};

}  // namespace

Graph FuseProducts(Graph graph) {
  Fuser fuser(graph);
  for (Node& node : graph.nodes) {
    if (auto* loop = std::get_if<Loop>(&node.kind)) {
      loop->body = std::make_shared<Graph>(FuseProducts(*loop->body));
    }
    fuser.Fuse(node);
  }
  Prune(graph);
  return graph;
}

}  // namespace rondo::graph

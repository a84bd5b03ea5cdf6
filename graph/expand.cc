#include <array>
#include <utility>

#include "graph/builder.h"
#include "graph/passes.h"

namespace rondo::graph {
namespace {

constexpr int64_t kMostSmallWeights = 1 << 13;

// The operands that a trained recurrence has for those weights.
std::vector<Value> WeightsOf(Builder& builder, const Recurrence& layer) {
  std::vector<Value> all;
  for (const Weight weight : {kWeightIh, kWeightHh, kBiasIh, kBiasHh}) {
    std::vector<float> values;
    for (const LayerWeights& own : *layer.weights)
      values.insert(values.end(), own[weight].begin(), own[weight].end());
    Shape shape = {std::ssize(*layer.weights), layer.spec.gates_size()};
    if (!IsBias(weight)) shape.push_back(layer.spec.extent(weight).columns);
    all.push_back(builder.Floats(shape, std::move(values)));
  }
  return all;
}

// Spells one recurrence out. States are [directions, batch, hidden].
class Expander {
 public:
  Expander(Builder& builder, const LayerSpec& spec, std::span<const Value> weights)
      : builder_(builder), spec_(spec), weights_(weights), ways_(weights[0].size(0)) {}

  // From x and the first state, to y and the last state.
  std::vector<Value> Expand(std::span<const Value> operands) {
    const Value& x = operands[0];
    const int64_t steps = x.size(0);
    // A small cell that only adds its two products does better with them as one, step by step.
    const bool together = !IsGru(spec_.cell) && spec_.parameters() <= kMostSmallWeights &&
                          builder_.IsConstant(weights_[0]);
    const auto feed = [&](const Value& inputs) { return Affine(inputs, kWeightIh, kBiasIh); };
    const Value rows = builder_.Reshape(x, {steps, 1, x.size(1), x.size(2)});
    const Value fed = InOwnOrder(
        together ? builder_.Broadcast(rows, {steps, ways_, x.size(1), x.size(2)}) : feed(rows));
    const auto step = [&](std::span<const Value> state, std::span<const Value> slices) {
      std::vector<Value> next = Step(together ? feed(slices[0]) : slices[0], state);
      next.push_back(next[0]);
      return next;
    };
    const Shape h = operands[1].shape();
    std::vector<Value> results =
        steps == 1 ? step(operands.subspan(1),
                          std::array{builder_.Reshape(fed, {h[0], h[1], fed.size(3)})})
                   : builder_.Repeat(steps, operands.subspan(1), {&fed, 1}, step);
    const Value y = InOwnOrder(builder_.Reshape(results.back(), {steps, h[0], h[1], h[2]}));
    results.pop_back();
    results.insert(results.begin(), builder_.Transpose(y, std::array<int64_t, 4>{0, 2, 1, 3}));
    return results;
  }

 private:
  // Turns the steps of the second direction round, in [steps, directions, ...].
  Value InOwnOrder(const Value& all) {
    if (ways_ == 1) return all;
    const Value second = builder_.Slice(all, 1, 1, 1);
    return builder_.Concat(std::array{builder_.Slice(all, 1, 0, 1),
                                      builder_.Slice(second, 0, all.size(0) - 1, all.size(0), -1)},
                           1);
  }

  // Of those gates, as [directions, 1, outputs, columns].
  Value Rows(Weight weight, int64_t first, int64_t gates) {
    const int64_t units = spec_.hidden_size;
    const Value part = builder_.Slice(weights_[weight], 1, first * units, gates * units);
    return builder_.Reshape(part, {ways_, 1, part.size(1), part.size() / ways_ / part.size(1)});
  }

  // From [..., directions or 1, batch, columns] to [..., directions, batch, outputs]. No count of
  // gates means all.
  Value Affine(const Value& x, Weight weight, Weight bias, int64_t first = 0, int64_t gates = 0) {
    if (gates == 0) gates = Gates(spec_.cell);
    Shape shape = x.shape();
    shape.insert(shape.end() - 1, 1);
    const Value sums = builder_.Contract(builder_.Reshape(x, shape), Rows(weight, first, gates),
                                         std::array{x.rank()});
    shape = sums.shape();
    shape.pop_back();
    return builder_.Reshape(builder_.Apply(Op::kAdd, sums, Rows(bias, first, gates)), shape);
  }

  Value Gate(const Value& sums, int64_t gate) {
    return builder_.Slice(sums, 2, gate * spec_.hidden_size, spec_.hidden_size);
  }

  std::vector<Value> Step(const Value& fed, std::span<const Value> state) {
    const Cell cell = spec_.cell;
    if (IsGru(cell)) return {GruStep(fed, state[0])};
    const Value sums = builder_.Apply(Op::kAdd, Affine(state[0], kWeightHh, kBiasHh), fed);
    if (cell != Cell::kLstm) {
      const Op op = cell == Cell::kRnnTanh   ? Op::kTanh
                    : cell == Cell::kRnnRelu ? Op::kRelu
                                             : Op::kSigmoid;
      return {builder_.Apply(op, sums)};
    }
    const auto gated = [&](int64_t gate, const Value& value) {
      return builder_.Apply(Op::kMul, builder_.Apply(Op::kSigmoid, Gate(sums, gate)), value);
    };
    const Value kept = gated(1, state[1]);
    const Value c =
        builder_.Apply(Op::kAdd, kept, gated(0, builder_.Apply(Op::kTanh, Gate(sums, 2))));
    return {gated(3, builder_.Apply(Op::kTanh, c)), c};
  }

  Value GruStep(const Value& fed, const Value& h) {
    const bool before = spec_.cell == Cell::kGruResetBefore;
    const Value own = Affine(h, kWeightHh, kBiasHh, 0, before ? 2 : 3);
    const auto gate = [&](int64_t index) {
      return builder_.Apply(Op::kSigmoid,
                            builder_.Apply(Op::kAdd, Gate(own, index), Gate(fed, index)));
    };
    Value reset = builder_.Apply(Op::kMul, gate(0), before ? h : Gate(own, 2));
    if (before) reset = Affine(reset, kWeightHh, kBiasHh, 2, 1);
    const Value fresh = builder_.Apply(Op::kTanh, builder_.Apply(Op::kAdd, reset, Gate(fed, 2)));
    const Value update = gate(1);
    return builder_.Apply(Op::kAdd, fresh,
                          builder_.Apply(Op::kMul, update, builder_.Apply(Op::kSub, h, fresh)));
  }

  Builder& builder_;
  const LayerSpec& spec_;
  std::span<const Value> weights_;
  int64_t ways_;
};

// What stands for a recurrence of either kind, where it `stays` as a trained one or is spelled out.
std::vector<Value> Replace(Builder& builder, const Node& node, std::span<const Value> operands,
                           bool stays) {
  if (const auto* trained = node.as<TrainedRecurrence>()) {
    if (stays) return {};
    return Expander(builder, trained->spec, operands.last(4))
        .Expand(operands.first(operands.size() - 4));
  }
  const Recurrence& layer = *node.as<Recurrence>();
  const std::vector<Value> weights = WeightsOf(builder, layer);
  std::vector<Value> results =
      stays ? builder.Recur(layer.spec, operands[0], operands.subspan(1), weights)
            : Expander(builder, layer.spec, weights).Expand(operands);
  for (Value& result : results) result = builder.Reshape(result, {result.size()});
  return {builder.Concat(results, 0)};
}

Result<Graph> Expand(const Graph& graph, const std::function<bool(const Node&)>& keep,
                     bool as_trained) {
  const auto outermost = [&](const Node& node) {
    return !std::less()(&node, graph.nodes.data()) && !std::less()(&graph.nodes.back(), &node);
  };
  const auto make_rule = [&](Builder& builder) -> Builder::Rule {
    return [&](const Node& node, std::span<const Value> operands) -> std::vector<Value> {
      if (!node.as<Recurrence>() && !node.as<TrainedRecurrence>()) return {};
      const bool stays = outermost(node) && keep(node);
      if (stays && !as_trained) return {};
      return Replace(builder, node, operands, stays);
    };
  };
  return Catching([&] { return Rewritten(graph, make_rule); });
}

}  // namespace

Result<Graph> ExpandRecurrences(const Graph& graph, const std::function<bool(const Node&)>& keep) {
  return Expand(graph, keep, /*as_trained=*/false);
}

Result<Graph> ExpandForGradients(const Graph& graph, const std::function<bool(const Node&)>& keep) {
  return Expand(graph, keep, /*as_trained=*/true);
}

}  // namespace rondo::graph

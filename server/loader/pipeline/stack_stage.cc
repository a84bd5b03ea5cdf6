// A bare stack as the nodes of a graph.
#include <ranges>

#include "server/loader/pipeline/stage.h"

namespace rondo::pipeline {
namespace {

using graph::Op;

class StackWriter {
 public:
  StackWriter(const Context& context, const BareStack& stack, const std::string& prefix)
      : context_(context), b_(context.b), stack_(stack), prefix_(prefix) {}

  // The states are h and any c of each layer in turn.
  Value Run(Value x, std::span<Value> states) {
    const size_t each = states.size() / stack_.spec.layers;
    for (const Operation& operation : stack_.before) x = Apply(operation, x);
    for (int64_t layer = 0; layer < stack_.spec.layers; ++layer)
      x = Layer(layer, x, states.subspan(layer * each, each));
    for (const Operation& operation : stack_.after) x = Apply(operation, x);
    return x;
  }

 private:
  // Zeros for one that the stack lacks.
  Value WeightOf(const std::string& name, const Shape& shape, const std::vector<float>& values) {
    if (values.empty()) return b_.Full(shape, graph::Type::kFloat, 0);
    return context_.weights == nullptr ? b_.Floats(shape, values)
                                       : b_.Reshape(context_.weights->at(prefix_ + name), shape);
  }

  Value Product(const Value& x, const Value& weight) {
    return b_.MatMul(x, b_.Permute(weight, {1, 0}));
  }

  // After a last-step layer, each row is that of the sequence so far.
  Value Apply(const Operation& operation, const Value& x) {
    if (const auto* linear = std::get_if<Linear>(&operation)) {
      const auto& [weight, bias] = *linear;
      const Extent extent = weight.extent;
      return b_.Plus(
          Product(x, WeightOf(weight.name, {extent.rows, extent.columns}, weight.values)),
          WeightOf(bias.name, {extent.rows}, bias.values));
    }
    const auto* activation = std::get_if<Activation>(&operation);
    if (activation == nullptr) return x;
    if (*activation == Activation::kSoftmax) return b_.Softmax(x, {1});
    if (*activation == Activation::kLogSoftmax) {
      const Value shifted =
          b_.Minus(x, b_.Detached(b_.Reduce(graph::Reduction::kMax, x, std::array<int64_t, 1>{1})));
      return b_.Minus(shifted, b_.Apply(Op::kLog, b_.Total(b_.Apply(Op::kExp, shifted), {1})));
    }
    if (*activation == Activation::kRelu) return b_.Apply(Op::kRelu, x);
    return b_.Apply(*activation == Activation::kTanh ? Op::kTanh : Op::kSigmoid, x);
  }

  // A projection is folded into the recurrent weights, so h is kept as it is before that.
  Value Layer(int64_t layer, const Value& x, std::span<Value> state) {
    const LayerSpec own = stack_.spec.at(layer);
    const auto read = [&](Weight weight) {
      const Extent extent = own.extent(weight);
      return WeightOf(stack_.weight_names[layer][weight],
                      IsBias(weight) ? Shape{own.gates_size()} : Shape{extent.rows, extent.columns},
                      stack_.weights[layer][weight]);
    };
    std::vector weights = {read(kWeightIh), read(kWeightHh), read(kBiasIh), read(kBiasHh)};
    const bool projects = own.projection_size > 0;
    if (projects) weights[kWeightHh] = b_.MatMul(weights[kWeightHh], read(kWeightHr));
    const std::vector<Value> results =
        Recur({own.cell, DType::kF32, own.input_size, own.hidden_size}, b_.Unsqueeze(x, 1), state,
              std::move(weights));
    std::ranges::copy(results | std::views::drop(1), state.begin());
    const Value y = b_.Reshape(results[0], {x.size(0), own.hidden_size});
    return projects ? Product(y, read(kWeightHr)) : y;
  }

  std::vector<Value> Recur(const LayerSpec& spec, const Value& x, std::span<const Value> state,
                           std::vector<Value> weights) {
    if (context_.weights != nullptr) {
      for (Value& weight : weights) weight = b_.Unsqueeze(weight, 0);
      return b_.Recur(spec, x, state, weights);
    }
    auto fixed = std::make_shared<StackWeights>(1);
    for (auto [values, weight] : std::views::zip(fixed->front(), weights))
      values = b_.ReadFloats(weight);
    return b_.Recur({spec, std::move(fixed)}, x, state);
  }

  const Context& context_;
  Emitter& b_;
  const BareStack& stack_;
  const std::string& prefix_;
};

}  // namespace

Stage CallStack(std::shared_ptr<const Model> model, const std::string& prefix) {
  const BareStack& stack = model->stack();
  Stage stage{.results = {{.width = stack.output_size()}}, .result_names = {"y"}};
  stage.states.assign(stack.spec.layers * std::ssize(stack.StateShapes()),
                      ZeroState({1, 1, stack.spec.hidden_size}));
  for (const auto& [name, tensor] : stack.Parameters()) {
    stage.weights[prefix + name] = {
        tensor.shape, std::make_shared<const std::vector<float>>(tensor.view().ToFloats())};
  }
  stage.build = [model = std::move(model), prefix](const Context& context, auto inputs,
                                                   auto states) {
    return std::vector{StackWriter(context, model->stack(), prefix).Run(inputs[0], states)};
  };
  return stage;
}

}  // namespace rondo::pipeline

#include "server/model/gradients/pass_graph.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "graph/gradients/backward.h"
#include "graph/passes.h"
#include "server/model/differentiable.h"
#include "server/model/graph/step_graph.h"

namespace rondo {
namespace {

using graph::Builder;
using graph::Graph;
using graph::Op;
using graph::Type;
using graph::Value;

constexpr int64_t kMostSimplified = 1 << 22;
// A longer loop is lifted in blocks, which the backward pass computes again.
constexpr int64_t kLiftedElements = 1 << 22;
// Its lengths, its longest row and its key.
constexpr size_t kOwnInputs = 3;

Shape Joined(Shape outer, const Shape& inner) {
  outer.insert(outer.end(), inner.begin(), inner.end());
  return outer;
}

// Makes the graph of a whole forward pass out of that of one step. It takes the inputs, the states,
// its own inputs, and each weight.
class Chunker {
 public:
  Chunker(const Graph& step, const Signature& signature, const PassShape& shape)
      : step_(step), shape_(shape), rows_(shape.rows()), outputs_(signature.outputs.size()) {
    const Shape state_leading = shape.leading.size() == 2 ? Shape{rows_} : Shape();
    auto port = step.inputs.begin();
    const auto add = [&](size_t count, const Shape& leading, std::vector<Value>& to) {
      for (; count > 0; --count, ++port)
        to.push_back(b_.AddInput({port->name, port->type, Joined(leading, port->shape)}));
    };
    add(signature.inputs.size(), shape.leading, inputs_);
    add(signature.states.size(), state_leading, states_);
    lengths_ = b_.AddInput({"lengths", DType::kI64, {rows_}});
    longest_ = b_.AddInput({"longest", DType::kI64, {1}});
    key_ = b_.AddInput({"key", DType::kF32, {}});
    add(step.inputs.end() - port - 1, {}, weights_);
  }

  Graph Run() && {
    std::vector<Value> results =
        shape_.leading.empty() ? CallOnce(step_, inputs_, states_, key_) : Repeat();
    std::span<const graph::Port> ports = step_.outputs;
    if (shape_.as_y) {
      b_.AddOutput("y", DType::kF32, SideBySide(std::span(results).first(outputs_)));
      results.erase(results.begin(), results.begin() + static_cast<ptrdiff_t>(outputs_));
      ports = ports.subspan(outputs_);
    }
    for (const auto& [port, value] : std::views::zip(ports, results))
      b_.AddOutput(port.name, port.type, value);
    return std::move(b_).Finish();
  }

 private:
  std::vector<Value> CallOnce(const Graph& graph, std::span<const Value> inputs,
                              std::span<const Value> states, const Value& key) {
    std::vector<Value> all;
    for (const auto part : {inputs, states, std::span<const Value>(weights_), std::span(&key, 1)})
      all.insert(all.end(), part.begin(), part.end());
    return b_.Call(graph, all);
  }

  Value Numbers(const Shape& shape) {
    std::vector<int64_t> numbers(Elements(shape));
    std::ranges::iota(numbers, 0);
    return b_.Integers(shape, std::move(numbers));
  }

  // From the caller's layout to [steps, rows, values].
  Value BySteps(const Value& x) {
    const int64_t padded = shape_.padded_steps(), width = x.size() / padded / rows_;
    const Value all = shape_.batch_first ? b_.Transpose(b_.Reshape(x, {rows_, padded, width}),
                                                        Builder::Order{1, 0, 2})
                                         : b_.Reshape(x, {padded, rows_, width});
    return b_.Slice(all, 0, 0, shape_.steps);
  }

  // The other way, with zeros for the padding.
  Value AsCallers(const Value& stacked, const Shape& own) {
    const int64_t width = Elements(own);
    const Value zero = stacked.type == Type::kFloat ? b_.Float(0) : b_.Integer(0);
    Value all = b_.Reshape(stacked, {shape_.steps, rows_, width});
    if (shape_.ragged) all = b_.Apply(Op::kSelect, active_, all, zero);
    all = b_.Concat(
        std::array{all, b_.Broadcast(zero, {shape_.padded_steps() - shape_.steps, rows_, width})},
        0);
    if (shape_.batch_first) all = b_.Transpose(all, Builder::Order{1, 0, 2});
    return b_.Reshape(all, Joined(shape_.leading, own));
  }

  // A row that has ended computes what the longest does, so that its padding is never read, and no
  // infinity meets its gradients of zero.
  Value OrLongest(const Value& active, const Value& x) {
    if (!shape_.ragged) return x;
    const Value fixed = x.type == Type::kFloat ? b_.Apply(Op::kDetach, x) : x;
    return b_.Apply(Op::kSelect, active, x, b_.Take(fixed, x.rank() - 2, longest_));
  }

  std::vector<Value> Repeat() {
    if (step_.outputs.size() > outputs_ + states_.size()) {
      graph::Throw(
          Code::kFailedPrecondition,
          "it keeps statistics of its batch, so it trains on one call of its file at a time");
    }
    std::vector<bool> shared(step_.inputs.size());
    std::fill(shared.end() - 1 - std::ssize(weights_), shared.end() - 1, true);
    const Graph batched = rows_ == 1 ? step_ : Batched(step_, rows_, shared);
    active_ = b_.Apply(Op::kLess, Numbers({shape_.steps, 1, 1}), b_.Reshape(lengths_, {rows_, 1}));
    std::vector<Value> first, scanned;
    for (const Value& state : states_)
      first.push_back(b_.Reshape(state, {rows_, state.size() / rows_}));
    for (const Value& input : inputs_) scanned.push_back(OrLongest(active_, BySteps(input)));
    scanned.push_back(active_);
    scanned.push_back(
        b_.Apply(Op::kRandom, key_, b_.Apply(Op::kToFloat, Numbers({shape_.steps, rows_}))));
    const std::vector<Value> results =
        b_.Repeat(shape_.steps, first, scanned,
                  [&](auto states, auto slices) { return Step(batched, states, slices); });
    std::vector<Value> outputs;
    outputs.reserve(outputs_ + states_.size());
    for (size_t index = 0; index < outputs_; ++index)
      outputs.push_back(AsCallers(results[states_.size() + index], step_.outputs[index].shape));
    for (const auto& [state, last] : std::views::zip(states_, results))
      outputs.push_back(b_.Reshape(last, state.shape()));
    return outputs;
  }

  // Gives the next states, and then the outputs.
  std::vector<Value> Step(const Graph& batched, std::span<const Value> states,
                          std::span<const Value> slices) {
    const Value& active = slices[inputs_.size()];
    std::vector<Value> given;
    for (const Value& state : states) given.push_back(OrLongest(active, state));
    std::vector<Value> results =
        CallOnce(batched, slices.first(inputs_.size()), given, slices.back());
    std::ranges::rotate(results, results.begin() + static_cast<ptrdiff_t>(outputs_));
    for (auto [next, state] : std::views::zip(results, states)) {
      next = b_.Reshape(next, state.shape());
      if (shape_.ragged) next = b_.Apply(Op::kSelect, active, next, state);
    }
    return results;
  }

  Value SideBySide(std::span<const Value> outputs) {
    std::vector<Value> parts;
    for (const Value& output : outputs) {
      const Value rows =
          b_.Reshape(output, Joined(shape_.leading, {output.size() / Elements(shape_.leading)}));
      parts.push_back(rows.type == Type::kFloat ? rows : b_.Apply(Op::kToFloat, rows));
    }
    return b_.Concat(parts, std::ssize(shape_.leading));
  }

  const Graph& step_;
  const PassShape& shape_;
  int64_t rows_;
  size_t outputs_;
  Builder b_;
  std::vector<Value> inputs_, states_, weights_;
  Value lengths_, longest_, key_;
  Value active_;  // [steps, rows, 1].
};

// As far as the last that has one.
Value FlatGradients(Builder& b, const FlatLayout& layout,
                    std::span<const std::optional<Value>> gradients) {
  std::map<int64_t, Value> by_place;
  for (const auto& [place, gradient] :
       std::views::zip(layout.places | std::views::values, gradients)) {
    if (gradient) by_place[place.first] = b.Reshape(*gradient, {gradient->size()});
  }
  std::vector<Value> parts = {b.Floats({0}, {})};
  int64_t end = 0;
  for (const auto& [first, gradient] : by_place) {
    parts.insert(parts.end(), {b.Broadcast(b.Float(0), {first - end}), gradient});
    end = first + gradient.size();
  }
  return b.Concat(parts, 0);
}

PassGraph Differentiate(const Graph& forward, const PassShape& shape, const FlatLayout& layout) {
  const size_t given = forward.inputs.size() - layout.places.size();
  Builder b;
  std::vector<Value> inputs, seeds;
  for (const graph::Port& port : forward.inputs | std::views::take(given))
    inputs.push_back(b.AddInput(port));
  const Value flat = b.AddInput({"weights", DType::kF32, {layout.size}});
  for (const FlatLayout::Place& place : layout.places | std::views::values)
    inputs.push_back(b.Slice(flat, 0, place.first, Elements(place.shape)));
  std::vector<bool> wanted = shape.wanted, seeded = shape.seeded;
  wanted.insert(wanted.begin() + static_cast<ptrdiff_t>(given - kOwnInputs), kOwnInputs, false);
  seeded.resize(forward.outputs.size());
  for (const auto [index, port] : std::views::enumerate(forward.outputs)) {
    seeded[index] = seeded[index] && IsFloat(port.type);
    if (seeded[index]) seeds.push_back(b.AddInput({port.name, DType::kF32, port.shape}));
  }
  graph::Backward backward(b, forward, inputs, wanted, seeded);
  for (const auto& [port, value] : std::views::zip(forward.outputs, backward.Outputs()))
    b.AddOutput(port.name, port.type, value);
  const std::vector<std::optional<Value>> gradients = backward.Gradients(seeds);
  for (size_t index = 0; index < given; ++index) {
    const graph::Port& port = forward.inputs[index];
    if (wanted[index])
      b.AddOutput(port.name, port.type,
                  gradients[index].value_or(b.Broadcast(b.Float(0), port.shape)));
  }
  const std::span of_weights = std::span(gradients).subspan(given);
  b.AddOutput("weights", DType::kF32, FlatGradients(b, layout, of_weights));
  PassGraph pass{std::move(b).Finish(), forward.outputs.size(), {}, Work(forward)};
  for (const std::optional<Value>& gradient : of_weights)
    pass.reached.push_back(gradient.has_value());
  return pass;
}

}  // namespace

Result<PassGraph> MakePassGraph(const Model& model, const PassShape& shape,
                                const FlatLayout& weights) {
  const Signature& signature = GraphSignature(model);
  RONDO_ASSIGN(Graph step, StepGraph(std::bind_back(model.differentiable->import, shape.training),
                                     signature, shape.inputs, shape.state_batch));
  const auto deserves_kernel = [&](const graph::Node& layer) {
    return shape.leading.empty() && layer.operands[0].axes[0].size() > 1;
  };
  RONDO_ASSIGN(step, ExpandForGradients(step, deserves_kernel));
  step = SimplifyLayouts(step, kMostSimplified);
  return graph::Catching([&] {
    return Differentiate(LiftLoops(Chunker(step, signature, shape).Run(), kLiftedElements), shape,
                         weights);
  });
}

}  // namespace rondo

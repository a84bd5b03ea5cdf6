#include <array>
#include <cmath>
#include <functional>
#include <random>

#include "engine/random_graph.h"
#include "graph/builder.h"

namespace rondo::testing {
namespace {

using graph::Builder;
using graph::Op;
using graph::Value;

// Layers of one step, each of which takes x [width] and a state [rows, width].
class Layers {
 public:
  struct Step {
    Value y, next;
  };

  Layers(Builder& builder, std::mt19937& random, int64_t width)
      : b_(builder), random_(random), width_(width) {}

  Step Any(const Value& x, const Value& state) {
    const int64_t rows = state.size(0);
    if (random_() % 3 == 0) return Convolution(x, state);
    if (rows == 1) return random_() % 4 == 0 ? Held(x, state) : MinGru(x, state);
    return rows == 2 ? Complex(x, state) : Selective(x, state);
  }

 private:
  Value Weights(const Shape& shape) {
    std::vector<float> values(Elements(shape));
    for (float& value : values)
      value = std::uniform_real_distribution<float>(-1, 1)(random_) / std::sqrt(shape.back());
    return b_.Floats(shape, std::move(values));
  }
  Value Dense(const Value& x, int64_t outputs) {
    return b_.Reshape(b_.Contract(x, Weights({outputs, width_}), Builder::Order{1}), {outputs});
  }
  Value Gate(const Value& x) { return b_.Apply(Op::kSigmoid, Dense(x, width_)); }
  Value Times(const Value& a, const Value& b) { return b_.Apply(Op::kMul, a, b); }
  Value Plus(const Value& a, const Value& b) { return b_.Apply(Op::kAdd, a, b); }
  Value SumOfRows(const Value& a, const Value& b) {
    return b_.Reshape(b_.Contract(a, b, Builder::Order{0}), {width_});
  }

  // It remembers as many steps as the state has rows.
  Step Convolution(const Value& x, const Value& state) {
    const Value window = b_.Concat(std::array{state, b_.Reshape(x, {1, width_})}, 0);
    return {SumOfRows(window, Weights(window.shape())), b_.Slice(window, 0, 1, state.size(0))};
  }

  Step Held(const Value& x, const Value& state) { return {Plus(x, state), state}; }

  Step MinGru(const Value& x, const Value& h) {
    const Value change = Times(Gate(x), b_.Apply(Op::kSub, Dense(x, width_), h));
    const Value next = Plus(h, change);
    return {random_() % 2 == 0 ? next : Plus(change, h), next};
  }

  Step Complex(const Value& x, const Value& state) {
    const Value re = b_.Slice(state, 0, 0, 1), im = b_.Slice(state, 0, 1, 1);
    const Value cosine = b_.Apply(Op::kMul, Gate(x), b_.Float(0.7)), sine = Weights({1, width_});
    const Value real = Plus(b_.Apply(Op::kSub, Times(cosine, re), Times(sine, im)), x);
    const Value next = b_.Concat(std::array{real, Plus(Times(cosine, im), Times(sine, re))}, 0);
    return {SumOfRows(next, Weights(next.shape())), next};
  }

  Step Selective(const Value& x, const Value& h) {
    const int64_t rows = h.size(0);
    const Value dt = Gate(x), rates = b_.Apply(Op::kNeg, b_.Apply(Op::kExp, Weights(h.shape())));
    const Value fresh = Times(Times(dt, x), b_.Reshape(Dense(x, rows), {rows, 1}));
    const Value next = Plus(Times(b_.Apply(Op::kExp, Times(dt, rates)), h), fresh);
    return {SumOfRows(next, b_.Reshape(Dense(x, rows), {rows, 1})), next};
  }

  Builder& b_;
  std::mt19937& random_;
  int64_t width_;
};

}  // namespace

graph::Graph RandomScans(uint32_t seed) {
  std::mt19937 random(seed);
  const int64_t width = std::array{3, 20, 70, 300}[random() % 4];
  Builder b;
  Layers layers(b, random, width);
  Value x = b.AddInput({"x", DType::kF32, {width}});
  const int32_t states = 1 + static_cast<int32_t>(random() % 2);
  for (int32_t index = 0; index < states; ++index) {
    // A state packs some layers, and may have its axes the other way round.
    const int64_t packed = 1 + random() % 2, rows = 1 + random() % 4;
    const Builder::Order order = random() % 2 == 0 ? Builder::Order{0, 1} : Builder::Order{1, 0};
    const Shape shape = {packed * rows, width};
    const Value state =
        b.Transpose(b.AddInput({"state", DType::kF32, {shape[order[0]], shape[order[1]]}}), order);
    std::vector<Value> next;
    for (int64_t layer = 0; layer < packed; ++layer) {
      const Layers::Step step = layers.Any(x, b.Slice(state, 0, layer * rows, rows));
      x = b.Apply(Op::kTanh, b.Reshape(step.y, {width}));
      next.push_back(step.next);
    }
    b.AddOutput("next", DType::kF32, b.Transpose(b.Concat(next, 0), order));
  }
  b.AddOutput("y", DType::kF32, x);
  graph::Graph graph = std::move(b).Finish();
  for (int32_t state = 0; state < states; ++state) graph.states.push_back({1 + state, state});
  return graph;
}

graph::Graph RandomScansInLoop(uint32_t seed, int64_t passes) {
  const graph::Graph step = RandomScans(seed);
  Builder b;
  const Value x = b.AddInput({"x", DType::kF32, {passes, step.inputs[0].shape[0]}});
  std::vector<Value> first;
  first.reserve(step.states.size());
  for (const graph::State& state : step.states)
    first.push_back(b.AddInput(step.inputs[state.input]));
  const auto body = [&](std::span<const Value> carried, std::span<const Value> slices) {
    std::vector<Value> inputs = {slices[0]};
    inputs.insert(inputs.end(), carried.begin(), carried.end());
    return b.Call(step, inputs);
  };
  for (const Value& result : b.Repeat(passes, first, {&x, 1}, body))
    b.AddOutput("y", DType::kF32, result);
  return std::move(b).Finish();
}

}  // namespace rondo::testing

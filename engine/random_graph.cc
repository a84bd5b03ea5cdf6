#include "engine/random_graph.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "graph/builder.h"

namespace rondo::testing {
namespace {

using graph::Op;
using graph::Reduction;
using graph::Value;

constexpr int64_t kMostElements = 600, kMostWeights = 60'000;

class Generator {
 public:
  Generator(uint32_t seed, bool trained) : random_(seed), trained_(trained) {}

  graph::Graph Make() && {
    x_ = builder_.AddInput({"x", DType::kF32, {Between(1, 4), Between(1, 6), Between(2, 12)}});
    ids_ = builder_.AddInput({"ids", DType::kI64, {Between(1, 4)}});
    if (trained_) weights_ = builder_.AddInput({"weights", DType::kF32, {kMostWeights}});
    pool_ = {x_, Lookup(Weights({kRandomIds, 6}, 1))};
    std::vector<Value> next_states;
    for (int64_t count = Between(4, 14); count > 0; --count) {
      pool_.push_back(Between(0, 7) == 0 ? Stateful(next_states) : Grow(/*depth=*/0));
    }
    for (const Value& next : next_states) builder_.AddOutput("next", DType::kF32, next);
    builder_.AddOutput("row", DType::kF32, pool_[1]);
    builder_.AddOutput("count", DType::kI64, Integers());
    for (size_t at = 2; at < pool_.size(); ++at) {
      if (at + 1 == pool_.size() || Between(0, 2) == 0)
        builder_.AddOutput("y", DType::kF32, pool_[at]);
    }
    graph::Graph graph = std::move(builder_).Finish();
    for (int32_t state = 0; state < std::ssize(next_states); ++state)
      graph.states.push_back({(trained_ ? 3 : 2) + state, state});
    return graph;
  }

 private:
  int64_t Between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Between(0, std::ssize(choices) - 1)];
  }

  std::vector<float> Numbers(int64_t count, int64_t depth) {
    std::vector<float> values(count);
    for (float& value : values) {
      value =
          static_cast<float>(static_cast<double>(Between(-1500, 1500)) / 1000 / std::sqrt(depth));
    }
    return values;
  }
  Value Weights(const Shape& shape, int64_t depth) {
    if (!trained_ || Between(0, 3) == 0)
      return builder_.Floats(shape, Numbers(Elements(shape), depth));
    const Value part =
        builder_.Slice(weights_, 0, Between(0, kMostWeights - Elements(shape)), Elements(shape));
    return builder_.Apply(Op::kMul, builder_.Reshape(part, shape),
                          builder_.Float(1.5 / std::sqrt(depth)));
  }

  // One of the latest values, in a new layout.
  Value Any() {
    const int64_t count = std::ssize(pool_);
    Value value = pool_[Between(0, 1) == 0 ? count - 1 : Between(0, count - 1)];
    for (int64_t changes = Between(0, 2); changes > 0; --changes) value = Rearranged(value);
    return value.size() <= kMostElements ? value : Shaped(value, {Between(1, 20), 30});
  }

  Value Rearranged(const Value& x) {
    const int64_t axis = Between(0, x.rank() - 1), size = x.size(axis);
    std::vector<int64_t> order(x.rank());
    std::iota(order.begin(), order.end(), 0);
    switch (Between(0, 4)) {
      case 0:
        std::swap(order[axis], order[Between(0, x.rank() - 1)]);
        return builder_.Transpose(x, order);
      case 1: {
        const int64_t step = OneOf<int64_t>({1, 2, -1}), first = Between(0, size - 1);
        const int64_t most = step < 0 ? first + 1 : (size - first + step - 1) / step;
        return builder_.Slice(x, axis, first, Between((most + 1) / 2, most), step);
      }
      case 2: {
        const int64_t inner = std::gcd(x.size(), Between(2, 12));
        return builder_.Reshape(x, {x.size() / inner, inner});
      }
      case 3: {
        Shape border = x.shape();
        border[axis] = Between(1, 2);
        return builder_.Concat(std::array{builder_.Broadcast(builder_.Float(0.5), border), x, x},
                               axis);
      }
      default:
        order.resize(Between(1, size + 2));
        for (int64_t& index : order) index = Between(-size, size - 1);
        return builder_.Take(x, axis, builder_.Integers({std::ssize(order)}, order));
    }
  }

  // Its elements, as often as it takes.
  Value Shaped(const Value& x, const Shape& shape) {
    const int64_t size = Elements(shape), times = (size + x.size() - 1) / x.size();
    const Value repeated = builder_.Broadcast(builder_.Reshape(x, {x.size()}), {times, x.size()});
    return builder_.Reshape(
        builder_.Slice(builder_.Reshape(repeated, {times * x.size()}), 0, 0, size), shape);
  }

  Value Beside(const Value& x) {
    Shape shape = x.shape();
    if (Between(0, 2) == 0) shape[Between(0, x.rank() - 1)] = 1;
    return Between(0, 3) == 0 ? Weights(shape, 1) : Shaped(Any(), shape);
  }

  Value Lookup(const Value& table) { return builder_.Take(table, 0, ids_); }

  Value Integers() {
    const Value wide = builder_.Apply(Op::kMul, ids_, builder_.Integer(int64_t{1} << 40));
    const Value other =
        builder_.Apply(OneOf({Op::kDiv, Op::kRemainder, Op::kMax, Op::kBitXor, Op::kShiftRight}),
                       wide, builder_.Integer(7));
    const Value place = builder_.Reduce(OneOf({Reduction::kArgMax, Reduction::kArgMin}), x_,
                                        std::array{Between(0, 2)});
    return builder_.Apply(Op::kAdd, place,
                          builder_.Reduce(Reduction::kSum, other, std::array<int64_t, 1>{0}));
  }

  Value Grow(int depth) {
    const Value x = Any();
    const int64_t axis = Between(0, x.rank() - 1);
    switch (Between(0, depth < 2 ? 11 : 9)) {
      case 0:
        return builder_.Apply(OneOf({Op::kRelu, Op::kSigmoid, Op::kTanh, Op::kNeg, Op::kSoftplus,
                                     Op::kErf, Op::kSin}),
                              x);
      case 1:
        return builder_.Apply(
            OneOf({Op::kAdd, Op::kSub, Op::kMax, Op::kMin, Op::kLeakyRelu, Op::kElu}), x,
            Beside(x));
      case 2: {
        const Value positive = builder_.Apply(Op::kExp, builder_.Apply(Op::kTanh, x));
        return Between(0, 1) == 0 ? builder_.Apply(OneOf({Op::kLog, Op::kSqrt}), positive)
                                  : builder_.Apply(OneOf({Op::kPow, Op::kMul}), positive,
                                                   builder_.Apply(Op::kTanh, Beside(x)));
      }
      case 3:
        return builder_.Apply(Op::kSelect,
                              builder_.Apply(Op::kLess, Shaped(x_, x.shape()), builder_.Float(0)),
                              x, Beside(x));
      case 4:
        return Between(0, 1) == 0
                   ? builder_.Reduce(OneOf({Reduction::kMax, Reduction::kMin}), x, std::array{axis})
                   : Mean(builder_.Reduce(Reduction::kSum, x, std::array{axis}), x.size(axis));
      case 5:
        return Mean(builder_.Contract(x, builder_.Apply(Op::kTanh, Beside(x)), std::array{axis}),
                    x.size(axis));
      case 6:
        return Lookup(Shaped(x, {kRandomIds, Between(1, 9)}));
      case 7:
        return Convolution(x);
      case 8:
      case 9:
        return Dense(x);
      case 10:
        return Recurrence(x, Between(1, 9), {})[0];
      default:
        return Loop(x, depth);
    }
  }

  Value Mean(const Value& sum, int64_t terms) {
    return builder_.Apply(Op::kDiv, sum, builder_.Float(static_cast<double>(terms)));
  }

  Value Convolution(const Value& x) {
    const int64_t groups = Between(1, 3), channels = Between(1, 8), taps = Between(1, 3);
    const int64_t places = Between(1, 40), stride = Between(1, 2), dilation = Between(1, 2);
    const Value signal = Shaped(x, {groups, 1, channels, places * stride + taps * dilation});
    const Value sums =
        builder_.Contract(builder_.Windows(signal, 3, places, stride, taps, dilation),
                          Weights({groups, Between(1, 20), channels, 1, taps}, channels * taps),
                          std::array<int64_t, 2>{2, 4});
    return builder_.Apply(Op::kAdd, sums, Weights({sums.size(1), 1, 1, 1}, 1));
  }

  // Some are large enough for the tensor cores.
  Value Dense(const Value& x) {
    const int64_t places = Between(1, 3), outputs = OneOf<int64_t>({3, 20, 130, 200});
    const auto product = [&](const Value& of) {
      const int64_t depth = OneOf<int64_t>({5, 32, 131, 260});
      return builder_.Contract(Shaped(of, {places, 1, depth}), Weights({outputs, depth}, depth),
                               std::array<int64_t, 1>{2});
    };
    Value sums = builder_.Apply(OneOf({Op::kAdd, Op::kMul}), product(x), Weights({outputs, 1}, 1));
    if (Between(0, 1) == 0) sums = builder_.Apply(Op::kAdd, sums, product(Any()));
    return Between(0, 1) == 0
               ? builder_.Apply(OneOf({Op::kRelu, Op::kSigmoid, Op::kTanh}), sums)
               : builder_.Apply(OneOf({Op::kElu, Op::kLeakyRelu}), sums, builder_.Float(0.25));
  }

  // `first` makes each first state from its shape. Without it there may be two directions.
  std::vector<Value> Recurrence(const Value& x, int64_t steps,
                                const std::function<Value(const Shape&)>& first) {
    const LayerSpec spec{kCells[Between(0, kCells.size() - 1)], DType::kF32, Between(1, 6),
                         OneOf<int64_t>({3, 8, 64})};
    StackWeights weights(first ? 1 : Between(1, 2));
    for (LayerWeights& layer : weights) {
      for (const Weight weight : kWeights) {
        layer[weight] = Numbers(spec.extent(weight).size(), 4 * spec.extent(weight).columns);
      }
    }
    const Shape h = {std::ssize(weights), Between(1, 2), spec.hidden_size};
    std::vector<Value> state(spec.c_size() > 0 ? 2 : 1);
    for (Value& own : state) own = first ? first(h) : Shaped(Any(), h);
    if (trained_ && Between(0, 3) > 0) {
      const int64_t rows = spec.gates_size();
      const std::array operands = {Weights({h[0], rows, spec.input_size}, 4 * spec.input_size),
                                   Weights({h[0], rows, spec.hidden_size}, 4 * spec.hidden_size),
                                   Weights({h[0], rows}, 4), Weights({h[0], rows}, 4)};
      return builder_.Recur(spec, Shaped(x, {steps, h[1], spec.input_size}), state, operands);
    }
    return builder_.Recur({spec, std::make_shared<StackWeights>(weights)},
                          Shaped(x, {steps, h[1], spec.input_size}), state);
  }

  Value Loop(const Value& x, int depth) {
    const int64_t count = Between(1, 4);
    const Value other = Shaped(Any(), x.shape()), scanned = Rearranged(Any());
    const size_t outside = pool_.size();
    const std::vector<Value> results = builder_.Repeat(
        count, std::array{x, other}, std::array{Shaped(scanned, {count, Between(1, 9)})},
        [&](std::span<const Value> carried, std::span<const Value> slices) -> std::vector<Value> {
          pool_.push_back(builder_.Apply(Op::kAdd, carried[1], Shaped(slices[0], x.shape())));
          for (int64_t more = Between(1, 3); more > 0; --more) pool_.push_back(Grow(depth + 1));
          const Value next = builder_.Apply(Op::kTanh, Shaped(pool_.back(), x.shape()));
          return {next,
                  Between(0, 1) == 0 ? carried[0] : builder_.Apply(Op::kSub, next, carried[0]),
                  Any()};
        });
    pool_.resize(outside);
    pool_.push_back(results[Between(0, 1)]);
    return results[2];
  }

  // A known cell, a value of the step before, or a cycle of any nodes.
  Value Stateful(std::vector<Value>& next_states) {
    const auto state = [&](const Shape& shape) {
      return builder_.AddInput({"state", DType::kF32, shape});
    };
    const Value x = Any();
    const int64_t kind = Between(0, 3);
    if (kind < 2) {
      const std::vector<Value> results = Recurrence(x, Between(1, 2), state);
      next_states.insert(next_states.end(), results.begin() + 1, results.end());
      return results[0];
    }
    const Value before = state(x.shape());
    next_states.push_back(
        kind == 2 ? x : builder_.Apply(Op::kTanh, builder_.Apply(Op::kSub, x, Mean(before, 2))));
    return builder_.Concat(std::array{before, x}, 0);
  }

  std::mt19937 random_;
  bool trained_;
  graph::Builder builder_;
  Value x_, ids_, weights_;
  std::vector<Value> pool_;
};

}  // namespace

uint32_t CountOfGraphs(uint32_t usual) {
  const char* wanted = std::getenv("RONDO_RANDOM_GRAPHS");
  return wanted ? std::stoul(wanted) : usual;
}

graph::Graph RandomGraph(uint32_t seed, bool trained) { return Generator(seed, trained).Make(); }

}  // namespace rondo::testing

// RNN, GRU and LSTM: on the kernels of a known cell where there is one, and otherwise as a loop.
#include <algorithm>
#include <memory>
#include <optional>

#include "server/loader/onnx/import/activations.h"
#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

enum Input : uint8_t { kX, kW, kR, kB, kLengths, kFirstH, kFirstC, kPeepholes };

// A node's operands, checked, and with the steps first. A layer's gates are in ONNX's order: i, o,
// f, c for an LSTM and z, r, h for a GRU.
struct Layer {
  int64_t gates = 1, ways = 1, hidden = 0;
  bool reversed = false;                // Whether its only direction runs from the last step.
  Value x;                              // [steps, batch, inputs].
  Value w, r;                           // [ways, gates * hidden, inputs or hidden].
  Value bias;                           // [ways, 2, gates * hidden].
  std::vector<Value> state;             // h and any c, [ways, batch, hidden].
  std::optional<Value> lengths;         // [batch]. Absent where all are full.
  std::vector<Activation> activations;  // Those of each direction, one after another.
};

std::vector<Activation> ActivationsOf(const Operation& op, const Layer& layer) {
  std::vector<std::string_view> defaults = {"Tanh"}, names = op.Texts("activations");
  if (layer.gates == 3) defaults = {"Sigmoid", "Tanh"};
  if (layer.gates == 4) defaults = {"Sigmoid", "Tanh", "Tanh"};
  const size_t count = defaults.size() * layer.ways;
  if (!names.empty() && names.size() < count)
    Reject("it has {} activations, and needs {}", names.size(), count);
  const std::vector<float> alphas = op.Floats("activation_alpha"),
                           betas = op.Floats("activation_beta");
  auto alpha = alphas.begin(), beta = betas.begin();
  std::vector<Activation> all;
  for (size_t index = 0; index < count; ++index) {
    Activation& f = all.emplace_back(
        Activation::Named(names.empty() ? defaults[index % defaults.size()] : names[index]));
    if (f.parameters >= 1 && alpha != alphas.end()) f.alpha = *alpha++;
    if (f.parameters >= 2 && beta != betas.end()) f.beta = *beta++;
  }
  return all;
}

bool IsBatchFirst(const Operation& op) { return op.Int("layout", 0) != 0; }

// Swaps the first two axes of a batch-first node's tensor, in either direction.
Value Swapped(Operation& op, const Value& x) {
  return op.b.MoveAxis(x, 0, IsBatchFirst(op) ? 1 : 0);
}

Layer LayerOf(Operation& op, int64_t gates) {
  Emitter& b = op.b;
  const std::string_view direction = op.Text("direction", "forward");
  Layer layer{gates, direction == "bidirectional" ? 2 : 1,
              Bounded(op.Int("hidden_size", op.InputOf(kR, 3).size(2)), 1, "hidden_size"),
              direction == "reverse"};
  const int64_t ways = layer.ways, hidden = layer.hidden, rows = gates * hidden;
  layer.x = Swapped(op, op.InputOf(kX, 3));
  layer.w = op.InputOf(kW, 3);
  if (layer.x.size(2) != layer.w.size(2)) {
    Reject("its input has shape {}; its weights take {} features", ShapeText(op.input().shape()),
           layer.w.size(2));
  }
  op.InputShaped(kW, {ways, rows, layer.x.size(2)});
  layer.r = op.InputShaped(kR, {ways, rows, hidden});
  const auto or_zeros = [&](Input index, const Shape& shape) {
    return op.HasInput(index) ? op.InputShaped(index, shape) : b.Full(shape, Type::kFloat, 0);
  };
  layer.bias = b.Reshape(or_zeros(kB, {ways, 2 * rows}), {ways, 2, rows});
  const int64_t steps = layer.x.size(0), batch = layer.x.size(1);
  const Shape state = IsBatchFirst(op) ? Shape{batch, ways, hidden} : Shape{ways, batch, hidden};
  layer.state = {Swapped(op, or_zeros(kFirstH, state))};
  if (gates == 4) layer.state.push_back(Swapped(op, or_zeros(kFirstC, state)));
  if (op.HasInput(kLengths)) {
    const Value lengths = b.Within(op.InputShaped(kLengths, {batch}), steps);
    if (!b.IsConstant(lengths) || std::ranges::count(b.ReadIntegers(lengths), steps) != batch)
      layer.lengths = lengths;
  }
  layer.activations = ActivationsOf(op, layer);
  return layer;
}

bool ResetsAfter(const Operation& op) { return op.Int("linear_before_reset", 0) != 0; }

bool HasConstantWeights(const Emitter& b, const Layer& layer) {
  return b.IsConstant(layer.w) && b.IsConstant(layer.r) && b.IsConstant(layer.bias);
}

// Absent where the kernels have no such cell.
std::optional<Cell> KnownCell(Operation& op, const Layer& layer) {
  const Emitter& b = op.b;
  if (layer.lengths || op.Has("clip") || op.Int("input_forget", 0) != 0 || layer.x.size(2) == 0 ||
      !(HasConstantWeights(b, layer) || op.evaluator.program().for_gradients)) {
    return std::nullopt;
  }
  if (op.HasInput(kPeepholes)) {
    if (!b.IsConstant(op.input(kPeepholes))) return std::nullopt;
    if (std::ranges::count(op.ConstantFloats(kPeepholes), 0.0F) != op.input(kPeepholes).size())
      return std::nullopt;
  }
  const auto are = [&](const std::vector<std::string_view>& names) {
    for (size_t index = 0; index < layer.activations.size(); ++index) {
      if (layer.activations[index].name != names[index % names.size()]) return false;
    }
    return true;
  };
  if (layer.gates == 4 && are({"Sigmoid", "Tanh", "Tanh"})) return Cell::kLstm;
  if (layer.gates == 3 && are({"Sigmoid", "Tanh"}))
    return ResetsAfter(op) ? Cell::kGru : Cell::kGruResetBefore;
  if (layer.gates > 1) return std::nullopt;
  if (are({"Tanh"})) return Cell::kRnnTanh;
  if (are({"Relu"})) return Cell::kRnnRelu;
  return are({"Sigmoid"}) ? std::optional(Cell::kRnnSigmoid) : std::nullopt;
}

Axes KernelOrder(const Layer& layer) {
  return layer.gates == 4 ? Axes{0, 2, 3, 1} : layer.gates == 3 ? Axes{1, 0, 2} : Axes{0};
}

// Of a constant [gates * hidden, ...], with the gates in the kernels' order.
std::vector<float> InKernelOrder(Emitter& b, const Layer& layer, const Value& weights) {
  std::vector<float> all;
  for (const int64_t gate : KernelOrder(layer)) {
    const std::vector<float> own =
        b.ReadFloats(b.Slice(weights, 0, gate * layer.hidden, layer.hidden));
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

std::shared_ptr<const StackWeights> ConstantWeights(Emitter& b, const Layer& layer) {
  const auto weights = std::make_shared<StackWeights>(layer.ways);
  for (int64_t way = 0; way < layer.ways; ++way) {
    LayerWeights& own = (*weights)[way];
    const Value bias = b.At(layer.bias, 0, way);
    own[kWeightIh] = InKernelOrder(b, layer, b.At(layer.w, 0, way));
    own[kWeightHh] = InKernelOrder(b, layer, b.At(layer.r, 0, way));
    own[kBiasIh] = InKernelOrder(b, layer, b.At(bias, 0, 0));
    own[kBiasHh] = InKernelOrder(b, layer, b.At(bias, 0, 1));
  }
  return weights;
}

std::vector<Value> TrainedWeights(Emitter& b, const Layer& layer) {
  std::vector weights = {layer.w, layer.r, b.At(layer.bias, 1, 0), b.At(layer.bias, 1, 1)};
  for (Value& weight : weights) {
    std::vector<Value> gates;
    for (const int64_t gate : KernelOrder(layer))
      gates.push_back(b.Slice(weight, 1, gate * layer.hidden, layer.hidden));
    weight = b.Join(gates, 1);
  }
  return weights;
}

// This and RunAsLoops give y [steps, batch, ways, hidden], and then the last state.
std::vector<Value> RunOnKernels(Emitter& b, const Layer& layer, Cell cell) {
  const LayerSpec spec{.cell = cell, .input_size = layer.x.size(2), .hidden_size = layer.hidden};
  const Value x = layer.reversed ? b.Reverse(layer.x, 0) : layer.x;
  std::vector<Value> results = HasConstantWeights(b, layer)
                                   ? b.Recur({spec, ConstantWeights(b, layer)}, x, layer.state)
                                   : b.Recur(spec, x, layer.state, TrainedWeights(b, layer));
  if (layer.reversed) results[0] = b.Reverse(results[0], 0);
  return results;
}

// One direction of a layer, spelled out in arithmetic.
class SpelledCell {
 public:
  SpelledCell(Operation& op, const Layer& layer, int64_t way)
      : op_(op), b_(op.b), layer_(layer), way_(way) {}

  // For all steps at once.
  Value InputProduct(const Value& x) const { return Linear(x, layer_.w, 0, 0, layer_.gates); }

  // From one step's input product and the state, each [batch, ...].
  std::vector<Value> Next(const Value& input, std::span<const Value> state) const {
    if (layer_.gates == 4) return NextOfLstm(input, state[0], state[1]);
    if (layer_.gates == 3) return {NextOfGru(input, state[0])};
    return {Activate(0, b_.Plus(input, StateProduct(state[0], 0, 1)))};
  }

 private:
  Value Gates(const Value& all, int64_t axis, int64_t first, int64_t count = 1) const {
    return b_.Slice(all, axis, first * layer_.hidden, count * layer_.hidden);
  }

  Value Linear(const Value& x, const Value& weights, int64_t half, int64_t first,
               int64_t count) const {
    const Value matrix = b_.Permute(Gates(b_.At(weights, 0, way_), 0, first, count), {1, 0});
    return b_.Plus(b_.MatMul(x, matrix),
                   Gates(b_.At(b_.At(layer_.bias, 0, way_), 0, half), 0, first, count));
  }

  Value StateProduct(const Value& h, int64_t first, int64_t count) const {
    return Linear(h, layer_.r, 1, first, count);
  }

  const Activation& Function(int64_t index) const {
    return layer_.activations[way_ * std::ssize(layer_.activations) / layer_.ways + index];
  }

  Value Activate(int64_t index, const Value& x) const {
    const double clip = op_.Float("clip", 0);
    return Function(index)(b_, op_.Has("clip") ? b_.Clamp(x, -clip, clip) : x);
  }

  Value NextOfGru(const Value& input, const Value& h) const {
    const Value own = StateProduct(h, 0, ResetsAfter(op_) ? 3 : 2);
    const Value gates = Activate(0, b_.Plus(Gates(input, 1, 0, 2), Gates(own, 1, 0, 2)));
    const Value update = Gates(gates, 1, 0), reset = Gates(gates, 1, 1);
    const Value kept = ResetsAfter(op_) ? b_.Times(reset, Gates(own, 1, 2))
                                        : StateProduct(b_.Times(reset, h), 2, 1);
    const Value candidate = Activate(1, b_.Plus(Gates(input, 1, 2), kept));
    return b_.Plus(b_.Times(b_.Not(update), candidate), b_.Times(update, h));
  }

  std::vector<Value> NextOfLstm(const Value& input, const Value& h, const Value& c) const {
    const Value sums = b_.Plus(input, StateProduct(h, 0, 4));
    const auto gate = [&](int64_t index, const Value& seen) {
      const Value sum = Gates(sums, 1, index);
      if (!op_.HasInput(kPeepholes)) return Activate(0, sum);
      const Value peepholes =
          b_.At(op_.InputShaped(kPeepholes, {layer_.ways, 3 * layer_.hidden}), 0, way_);
      return Activate(0, b_.Plus(sum, b_.Times(Gates(peepholes, 0, index), seen)));
    };
    const Value in = gate(0, c), forget = op_.Int("input_forget", 0) != 0 ? b_.Not(in) : gate(2, c);
    const Value next = b_.Plus(b_.Times(forget, c), b_.Times(in, Activate(1, Gates(sums, 1, 3))));
    return {b_.Times(gate(1, next), Function(2)(b_, next)), next};
  }

  Operation& op_;
  Emitter& b_;
  const Layer& layer_;
  int64_t way_;
};

// Gives the last state, and then y [steps, batch, hidden]. Past a row's length its state stands
// still and y is zero. A row with no steps gives a state of zeros, as in ONNX Runtime.
std::vector<Value> RunDirection(Operation& op, const Layer& layer, int64_t way) {
  Emitter& b = op.b;
  const SpelledCell cell(op, layer, way);
  const int64_t steps = layer.x.size(0);
  const auto in_order = [&](const Value& x) {
    return layer.reversed || way == 1 ? b.Reverse(x, 0) : x;
  };
  std::vector<Value> first, scanned = {in_order(cell.InputProduct(layer.x))};
  for (const Value& part : layer.state) first.push_back(b.At(part, 0, way));
  if (layer.lengths)
    scanned.push_back(in_order(b.Less(b.Iota(steps, 2), b.Trailing(*layer.lengths, 1))));
  std::vector<Value> results = b.Repeat(
      steps, first, scanned, [&](std::span<const Value> state, std::span<const Value> slices) {
        std::vector<Value> next = cell.Next(slices[0], state);
        next.push_back(next[0]);
        for (size_t index = 0; layer.lengths && index < next.size(); ++index) {
          next[index] =
              b.Where(slices[1], next[index], index < state.size() ? state[index] : b.Float(0));
        }
        return next;
      });
  for (size_t index = 0; layer.lengths && index < first.size(); ++index) {
    results[index] = b.Where(b.Equal(b.Trailing(*layer.lengths, 1), 0.0), 0.0, results[index]);
  }
  results.back() = in_order(results.back());
  return results;
}

std::vector<Value> RunAsLoops(Operation& op, const Layer& layer) {
  std::vector<std::vector<Value>> parts(layer.state.size() + 1);
  for (int64_t way = 0; way < layer.ways; ++way) {
    const std::vector<Value> own = RunDirection(op, layer, way);
    for (size_t index = 0; index < own.size(); ++index) parts[index].push_back(own[index]);
  }
  std::vector<Value> results = {op.b.Stack(parts.back(), 2)};
  for (size_t index = 0; index < layer.state.size(); ++index)
    results.push_back(op.b.Stack(parts[index], 0));
  return results;
}

template <int64_t kGates>
void Recurrent(Operation& op) {
  const Layer layer = LayerOf(op, kGates);
  const std::optional<Cell> cell = KnownCell(op, layer);
  const std::vector<Value> results =
      cell ? RunOnKernels(op.b, layer, *cell) : RunAsLoops(op, layer);
  op.Give(op.b.Permute(results[0], IsBatchFirst(op) ? Axes{1, 0, 2, 3} : Axes{0, 2, 1, 3}));
  for (size_t index = 1; index < results.size(); ++index) op.Give(Swapped(op, results[index]));
}

constexpr std::string_view kAttributes =
    "activation_alpha activation_beta activations=Affine|Elu|HardSigmoid|LeakyRelu|Relu|ScaledTanh|"
    "Sigmoid|Softplus|Softsign|Tanh|ThresholdedRelu clip direction=forward|reverse|bidirectional "
    "hidden_size input_forget layout linear_before_reset";

constexpr Rule kRules[] = {
    {"GRU", Recurrent<3>, kAttributes},
    {"LSTM", Recurrent<4>, kAttributes},
    {"RNN", Recurrent<1>, kAttributes},
};

}  // namespace

std::span<const Rule> RecurrentRules() { return kRules; }

}  // namespace rondo::onnx::lowering

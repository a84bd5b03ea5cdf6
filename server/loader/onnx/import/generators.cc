// Operators that make constants out of shapes and numbers.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

void ConstantOfShape(Operation& op) {
  const Shape shape = op.ConstantShape(0);
  if (!op.HasInput(1)) return op.Give(op.b.Full(shape, Type::kFloat, 0), DType::kF32);
  op.Give(op.b.Broadcast(op.Scalar(1), shape), op.type(1));
}

int64_t RangeLength(double steps) {
  if (steps < 0x1p62) return static_cast<int64_t>(std::max(steps, 0.0));
  Reject("its range has no end");
}

void Range(Operation& op) {
  Emitter& b = op.b;
  op.CheckSameType(0, 3);
  const auto number = [&](size_t index) {
    return IsFloat(op.type()) ? static_cast<long double>(b.ReadFloats(op.Scalar(index))[0])
                              : static_cast<long double>(op.ConstantInt(index));
  };
  // As in ONNX Runtime, the difference of two floats is rounded to a float.
  const long double span = number(1) - number(0);
  const long double rounded = IsFloat(op.type()) ? static_cast<float>(span) : span;
  const int64_t count = RangeLength(std::ceil(static_cast<double>(rounded / number(2))));
  const Value steps =
      b.Convert({b.Iota(count), DType::kI64}, IsFloat(op.type()) ? DType::kF32 : DType::kI64);
  op.Give(b.Plus(b.Times(steps, op.Scalar(2)), op.Scalar(0)));
}

void EyeLike(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.InputOf(0, 2);
  const DType type = op.Element("dtype", op.type());
  const Value diagonals = b.Minus(b.Iota(x.size(1)), b.Iota(x.size(0), 1));
  op.Give(b.Convert({b.Equal(diagonals, b.Integer(op.Int("k", 0))), DType::kBool}, type), type);
}

void NonZero(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.input();
  const std::vector<float> set = b.ReadFloats(b.Convert(op.array(0), DType::kBool));
  const int64_t count = std::ranges::count(set, 1.0F), rank = std::max<int64_t>(x.rank(), 1);
  Axes places(b.Reserve({rank, count}));
  for (int64_t flat = 0, found = 0; flat < std::ssize(set); ++flat) {
    if (set[flat] != 1) continue;
    for (int64_t axis = x.rank() - 1, rest = flat; axis >= 0; rest /= x.size(axis--)) {
      places[axis * count + found] = rest % x.size(axis);
    }
    ++found;
  }
  op.Give(b.Integers({rank, count}, std::move(places)), DType::kI64);
}

void GiveTable(Operation& op, const Shape& shape, std::vector<float> values) {
  const DType type = op.Element("output_datatype", DType::kF32);
  op.Give(op.b.Convert({op.b.Floats(shape, std::move(values))}, type), type);
}

// a0 - a1 cos(t) + a2 cos(2 t).
void CosineWindow(Operation& op, double a0, double a1, double a2) {
  std::vector<float> window(op.b.Reserve({op.ConstantInt(0)}));
  const int64_t size = std::ssize(window), period = op.Int("periodic", 1) != 0 ? size : size - 1;
  for (int64_t index = 0; index < size; ++index) {
    const double angle =
        2 * std::numbers::pi * static_cast<double>(index) / static_cast<double>(period);
    window[index] = static_cast<float>(a0 - a1 * std::cos(angle) + a2 * std::cos(2 * angle));
  }
  GiveTable(op, {size}, std::move(window));
}

void BlackmanWindow(Operation& op) { CosineWindow(op, 0.42, 0.5, 0.08); }

void HammingWindow(Operation& op) {
  if (op.step.opset < 29) return CosineWindow(op, 25.0 / 46, 21.0 / 46, 0);
  CosineWindow(op, op.Float("alpha", 0.54F), op.Float("beta", 0.46F), 0);
}

void HannWindow(Operation& op) { CosineWindow(op, 0.5, 0.5, 0); }

void MelWeightMatrix(Operation& op) {
  const int64_t bands = op.ConstantInt(0), length = Bounded(op.ConstantInt(1), 1, "dft_length");
  const auto rate = static_cast<double>(Bounded(op.ConstantInt(2), 1, "sample_rate"));
  const Shape shape = {length / 2 + 1, bands};
  std::vector<float> weights(op.b.Reserve(shape));
  const auto mel = [&](size_t index) {
    return 2595 * std::log10(1 + op.b.ReadFloats(op.Scalar(index))[0] / 700.0);
  };
  const double lowest = mel(3), step = (mel(4) - lowest) / static_cast<double>(bands + 2);
  const auto bin = [&](int64_t edge) {
    const double hertz =
        700 * (std::pow(10, (lowest + step * static_cast<double>(edge)) / 2595) - 1);
    const double place = std::floor(static_cast<double>(length + 1) * hertz / rate);
    if (place >= 0 && place < static_cast<double>(shape[0])) return static_cast<int64_t>(place);
    Reject("its edges lie outside the spectrum");
  };
  for (int64_t band = 0; band < bands; ++band) {
    const int64_t low = bin(band), peak = bin(band + 1), high = bin(band + 2);
    for (int64_t at = low; at < high; ++at) {
      const int64_t foot = at < peak ? low : high;
      weights[at * bands + band] = static_cast<float>(at - foot) / static_cast<float>(peak - foot);
    }
    weights[peak * bands + band] = 1;
  }
  GiveTable(op, shape, std::move(weights));
}

constexpr Rule kRules[] = {
    {"BlackmanWindow", BlackmanWindow, "periodic output_datatype:type", Inputs(0)},
    {"ConstantOfShape", ConstantOfShape, "value:tensor", Inputs(0)},
    {.name = "EyeLike", .lower = EyeLike, .attributes = "dtype:type k", .shape_only = Inputs(0)},
    {"HammingWindow", HammingWindow, "alpha beta periodic output_datatype:type", Inputs(0)},
    {"HannWindow", HannWindow, "periodic output_datatype:type", Inputs(0)},
    {"MelWeightMatrix", MelWeightMatrix, "output_datatype:type", Inputs(0, 1, 2, 3, 4)},
    {"NonZero", NonZero, "", Inputs(0)},
    {"Range", Range, "stash_type", Inputs(0, 1, 2)},
};

}  // namespace

std::span<const Rule> GeneratorRules() { return kRules; }

}  // namespace rondo::onnx::lowering

// Normalizations.
#include <algorithm>

#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

struct Moments {
  Moments(Emitter& b, const Value& x, const Axes& axes)
      : mean(b.Mean(x, axes)),
        centered(b.Minus(x, mean)),
        variance(b.Mean(b.Power(centered, 2), axes)) {}

  Value mean, centered, variance;
};

Value InverseDeviation(Operation& op, const Value& variance) {
  return op.b.Power(op.b.Plus(variance, op.Float("epsilon", 1e-5F)), -0.5);
}

// An input with a value for each channel, ready to be broadcast against the first input.
Value PerChannel(Operation& op, size_t index) {
  const Value& x = op.InputFrom(0, 2);
  return op.b.Trailing(op.InputShaped(index, {x.size(1)}), x.rank() - 2);
}

// Before opset 14, further outputs are what asks for training.
void CheckBatchNormalization(const Program& /*program*/, const Step& step) {
  if (step.opset >= 14 || std::ranges::count(step.outputs, kAbsent) + 1 >= std::ssize(step.outputs))
    return;
  Decline("the engine has no statistics of training in this opset; export it for inference");
}

void BatchNormalization(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.InputFrom(0, 1);
  const bool spatial = op.Int("spatial", 1) != 0 && x.rank() > 1;
  const auto parameter = [&](size_t index) {
    return spatial ? PerChannel(op, index) : op.input(index);
  };
  if (op.Int("training_mode", 0) == 0) {
    const Value scale = b.Times(parameter(1), InverseDeviation(op, parameter(4)));
    return op.Give(b.Plus(b.Times(x, scale), b.Minus(parameter(2), b.Times(parameter(3), scale))));
  }
  const Moments moments(b, x, Joined({{0}, AxisRange(2, x.rank())}));
  const Value scale = b.Times(parameter(1), InverseDeviation(op, moments.variance));
  op.Give(b.Plus(b.Times(moments.centered, scale), parameter(2)));
  const double momentum = op.Float("momentum", 0.9F);
  for (const size_t index : {3, 4}) {
    const Value now =
        b.Reshape(index == 3 ? moments.mean : moments.variance, op.input(index).shape());
    op.Give(b.Plus(b.Times(op.input(index), momentum), b.Times(now, 1 - momentum)), op.type(index));
  }
}

void InstanceNormalization(Operation& op) {
  Emitter& b = op.b;
  const Moments moments(b, op.input(), AxisRange(2, op.input().rank()));
  const Value scale = b.Times(PerChannel(op, 1), InverseDeviation(op, moments.variance));
  op.Give(b.Plus(b.Times(moments.centered, scale), PerChannel(op, 2)));
}

// Its scale and bias have a value for each channel, or in opset 18 for each group.
void GroupNormalization(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.InputFrom(0, 2);
  const int64_t groups = Bounded(op.Int("num_groups"), 1, "num_groups");
  const Moments moments(b, b.Regroup(x, 1, 1, {groups, x.size(1) / groups}),
                        AxisRange(2, x.rank() + 1));
  const auto parameter = [&](size_t index) {
    const Value& own = op.input(index);
    return b.Trailing(b.Reshape(own, {groups, own.size() / groups}), x.rank() - 2);
  };
  const Value scale = b.Times(parameter(1), InverseDeviation(op, moments.variance));
  op.Give(b.Reshape(b.Plus(b.Times(moments.centered, scale), parameter(2)), x.shape()));
}

void LayerNormalization(Operation& op) {
  Emitter& b = op.b;
  const Moments moments(b, op.input(), AxisRange(op.Axis(-1), op.input().rank()));
  const Value inverse = InverseDeviation(op, moments.variance);
  const Value scaled = b.Times(b.Times(moments.centered, inverse), op.input(1));
  op.Give(op.HasInput(2) ? b.Plus(scaled, op.input(2)) : scaled);
  op.Give(moments.mean, op.Element("stash_type", DType::kF32));
  op.Give(inverse, op.Element("stash_type", DType::kF32));
}

void RmsNormalization(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.input();
  const Value square = b.Mean(b.Power(x, 2), AxisRange(op.Axis(-1), x.rank()));
  op.Give(b.Times(b.Times(x, InverseDeviation(op, square)), op.input(1)), op.type(1));
}

void MeanVarianceNormalization(Operation& op) {
  Emitter& b = op.b;
  const Moments moments(b, op.input(), AxisIndices(op.Ints("axes", {0, 2, 3}), op.input().rank()));
  const double epsilon = op.Float("epsilon", 1e-9F);
  op.Give(b.Over(moments.centered, b.Plus(b.Apply(Op::kSqrt, moments.variance), epsilon)));
}

void LpNormalization(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.input();
  const auto p = static_cast<double>(Bounded(op.Int("p", 2), 1, "p"));
  const Value sum = b.Total(b.Power(b.Apply(Op::kAbs, x), p), {op.Axis(-1)});
  const Value none = b.Equal(sum, 0.0);
  op.Give(b.Where(none, 0.0, b.Over(x, b.Power(b.Where(none, 1.0, sum), 1 / p))));
}

void LocalResponseNormalization(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.InputFrom(0, 2);
  const int64_t size = Bounded(op.Int("size"), 1, "size"), channels = x.size(1);
  const Value squares = b.Extract(b.Power(x, 2), 1, -((size - 1) / 2), channels + size - 1);
  const Value mean = b.At(b.Mean(b.Windows(squares, 1, channels, 1, size, 1), {2}), 2, 0);
  const Value base = b.Plus(b.Times(mean, op.Float("alpha", 1e-4F)), op.Float("bias", 1));
  op.Give(b.Over(x, b.Power(base, op.Float("beta", 0.75F))));
}

constexpr Rule kRules[] = {
    {.name = "BatchNormalization",
     .lower = BatchNormalization,
     .attributes = "epsilon momentum spatial training_mode",
     .check = CheckBatchNormalization},
    {"GroupNormalization", GroupNormalization, "epsilon num_groups stash_type:type"},
    {"InstanceNormalization", InstanceNormalization, "epsilon"},
    {"LRN", LocalResponseNormalization, "alpha beta bias size"},
    {"LayerNormalization", LayerNormalization, "axis epsilon stash_type:type"},
    {"LpNormalization", LpNormalization, "axis p"},
    {"MeanVarianceNormalization", MeanVarianceNormalization, "axes epsilon"},
    {"RMSNormalization", RmsNormalization, "axis epsilon stash_type:type"},
};

}  // namespace

std::span<const Rule> NormalizationRules() { return kRules; }

}  // namespace rondo::onnx::lowering

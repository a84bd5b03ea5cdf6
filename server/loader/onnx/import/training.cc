// Operators that only a program for gradients has.
#include <algorithm>
#include <numbers>

#include "server/loader/onnx/file.h"
#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

void Detach(Operation& op) { op.Give(op.b.Detached(op.input())); }

// The key is mixed with the node's number, and then with each index in turn.
Value Uniform(Operation& op, int draw) {
  Emitter& b = op.b;
  Value numbers = b.Binary(Op::kRandom, op.Scalar(1), 2.0 * op.step.outputs[0] + draw);
  for (const int64_t size : op.input().shape())
    numbers = b.Binary(Op::kRandom, b.Trailing(numbers, 1), b.Apply(Op::kToFloat, b.Iota(size)));
  return numbers;
}

void RandomUniformLike(Operation& op) {
  const double low = op.Float("low", 0), high = op.Float("high", 1);
  const Value scaled = op.b.Scaled(Uniform(op, 0), high - low);
  op.Give(low == 0 ? scaled : op.b.Plus(scaled, low), op.Element("dtype", op.type()));
}

// By the Box-Muller transform.
void RandomNormalLike(Operation& op) {
  Emitter& b = op.b;
  const Value radius = b.Power(b.Times(b.Apply(Op::kLog, b.Not(Uniform(op, 0))), -2.0), 0.5);
  const Value normal =
      b.Times(radius, b.Apply(Op::kCos, b.Times(Uniform(op, 1), 2 * std::numbers::pi)));
  op.Give(b.Plus(b.Scaled(normal, op.Float("scale", 1)), op.Float("mean", 0)),
          op.Element("dtype", op.type()));
}

constexpr Rule kDetach = {"Detach", Detach};
constexpr Rule kRandomRules[] = {
    {"RandomNormalLike", RandomNormalLike, "dtype:type mean scale seed", 0, Inputs(0)},
    {"RandomUniformLike", RandomUniformLike, "dtype:type high low seed", 0, Inputs(0)},
};

}  // namespace

const Rule* FindTrainingRule(const Node& node) {
  if (node.domain() == "rondo" && node.op_type() == kDetach.name) return &kDetach;
  const Rule* found = std::ranges::find(kRandomRules, node.op_type(), &Rule::name);
  return IsStandard(node) && found != std::end(kRandomRules) ? found : nullptr;
}

}  // namespace rondo::onnx::lowering

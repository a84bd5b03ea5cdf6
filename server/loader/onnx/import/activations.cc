// Activations, and Dropout.
#include "server/loader/onnx/import/activations.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <numbers>

#include "base/text.h"
#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

template <Op kOp>
Value Plain(Emitter& b, const Value& x, const Activation& /*f*/) {
  return b.Apply(kOp, x);
}

template <Op kOp>
Value WithAlpha(Emitter& b, const Value& x, const Activation& f) {
  return b.Binary(kOp, x, f.alpha);
}

Value Relu(Emitter& b, const Value& x, const Activation& /*f*/) {
  return x.type == Type::kFloat ? b.Apply(Op::kRelu, x) : b.Binary(Op::kMax, x, 0.0);
}

Value Affine(Emitter& b, const Value& x, const Activation& f) {
  return b.Plus(b.Scaled(x, f.alpha), f.beta);
}

Value HardSigmoid(Emitter& b, const Value& x, const Activation& f) {
  return b.Clamp(Affine(b, x, f), 0, 1);
}

Value ScaledTanh(Emitter& b, const Value& x, const Activation& f) {
  return b.Scaled(b.Apply(Op::kTanh, b.Scaled(x, f.beta)), f.alpha);
}

Value Softsign(Emitter& b, const Value& x, const Activation& /*f*/) {
  return b.Over(x, b.Plus(b.Apply(Op::kAbs, x), 1.0));
}

Value ThresholdedRelu(Emitter& b, const Value& x, const Activation& f) {
  return b.Where(b.Less(f.alpha, x), x, 0.0);
}

constexpr Activation kActivations[] = {
    {"Affine", Affine, 2, 1, 0},
    {"Elu", WithAlpha<Op::kElu>, 1, 1},
    {"HardSigmoid", HardSigmoid, 2, 0.2, 0.5},
    {"LeakyRelu", WithAlpha<Op::kLeakyRelu>, 1, 0.01},
    {"Relu", Relu},
    {"ScaledTanh", ScaledTanh, 2, 1, 1},
    {"Sigmoid", Plain<Op::kSigmoid>},
    {"Softplus", Plain<Op::kSoftplus>},
    {"Softsign", Softsign},
    {"Tanh", Plain<Op::kTanh>},
    {"ThresholdedRelu", ThresholdedRelu, 1, 1},
};

// The activation that has the operator's name.
void Activate(Operation& op) {
  Activation f = Activation::Named(op.step.rule->name);
  f.alpha = op.Float("alpha", static_cast<float>(f.alpha));
  f.beta = op.Float("beta", static_cast<float>(f.beta));
  op.Give(f(op.b, op.input()));
}

void Celu(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.input();
  const double alpha = op.Float("alpha", 1);
  if (alpha > 0) return op.Give(b.Scaled(b.Binary(Op::kElu, b.Over(x, alpha), 1.0), alpha));
  const Value below = b.Times(b.Minus(b.Apply(Op::kExp, b.Over(x, alpha)), 1.0), alpha);
  op.Give(b.Where(b.Less(0.0, x), x, below));
}

Value Gelu(Operation& op) {
  Emitter& b = op.b;
  const Value& x = op.input();
  if (op.Text("approximate", "none") == "tanh") {
    // (1 + tanh(u)) / 2 is sigmoid(2 u).
    const Value cubic = b.Plus(x, b.Times(b.Power(x, 3), 0.044715));
    const double factor = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    return b.Times(x, b.Apply(Op::kSigmoid, b.Times(cubic, factor)));
  }
  const Value erf = b.Apply(Op::kErf, b.Times(x, 1 / std::numbers::sqrt2));
  return b.Times(b.Times(x, 0.5), b.Plus(erf, 1.0));
}

void HardSwish(Operation& op) {
  op.Give(op.b.Times(op.input(), HardSigmoid(op.b, op.input(), {.alpha = 1.0 / 6, .beta = 0.5})));
}

void Mish(Operation& op) {
  Emitter& b = op.b;
  op.Give(b.Times(op.input(), b.Apply(Op::kTanh, b.Apply(Op::kSoftplus, op.input()))));
}

void ParametricRelu(Operation& op) {
  Emitter& b = op.b;
  const Value &x = op.input(0), &slope = op.input(1);
  if (x.type == Type::kFloat) return op.Give(b.Apply(Op::kLeakyRelu, x, slope));
  op.GiveWrapped(b.Where(b.Less(x, 0.0), b.Times(x, slope), x));
}

void Selu(Operation& op) {
  const Value elu =
      op.b.Binary(Op::kElu, op.input(), op.Float("alpha", 1.67326319217681884765625F));
  op.Give(op.b.Scaled(elu, op.Float("gamma", 1.05070102214813232421875F)));
}

void Shrink(Operation& op) {
  Emitter& b = op.b;
  const Value x = b.Convert(op.array(0), DType::kF32);
  const double bias = op.Float("bias", 0), limit = op.Float("lambd", 0.5);
  const Value above = b.Where(b.Less(limit, x), b.Minus(x, bias), 0.0);
  op.Give(b.Convert({b.Where(b.Less(x, -limit), b.Plus(x, bias), above)}, op.type()));
}

Value Swish(Operation& op) {
  Emitter& b = op.b;
  return b.Times(op.input(), b.Apply(Op::kSigmoid, b.Scaled(op.input(), op.Float("alpha", 1))));
}

template <Value kFunction(Operation&)>
void Ungated(Operation& op) {
  op.Give(kFunction(op));
}

template <Value kFunction(Operation&)>
void Gated(Operation& op) {
  op.Give(op.b.Times(kFunction(op), op.InputShaped(1, op.input().shape())));
}

// It drops nothing where it does not train, or where its ratio is zero.
void CheckDropout(const Program& program, const Step& step) {
  const auto is_zero = [&](size_t index) {
    const auto found = program.literals.find(step.input(index));
    return found != program.literals.end() && found->second.values->floats == std::vector<float>{0};
  };
  if (step.input(2) == kAbsent || is_zero(2) || is_zero(1)) return;
  Decline("it may be in training mode, and the engine has no random numbers");
}

void Dropout(Operation& op) {
  op.Give(op.input());
  op.Give(op.b.Full(op.input().shape(), Type::kFloat, 1),
          op.step.opset < 10 ? op.type() : DType::kBool);
}

constexpr Rule kRules[] = {
    {"Celu", Celu, "alpha"},
    {.name = "Dropout", .lower = Dropout, .attributes = "ratio seed", .check = CheckDropout},
    {"Elu", Activate, "alpha"},
    {"GeGLU", Gated<Gelu>, "approximate=none|tanh"},
    {"Gelu", Ungated<Gelu>, "approximate=none|tanh"},
    {"HardSigmoid", Activate, "alpha beta"},
    {"HardSwish", HardSwish},
    {"LeakyRelu", Activate, "alpha"},
    {"Mish", Mish},
    {"PRelu", ParametricRelu},
    {"Relu", Activate},
    {"Selu", Selu, "alpha gamma"},
    {"Shrink", Shrink, "bias lambd"},
    {"Sigmoid", Activate},
    {"Softplus", Activate},
    {"Softsign", Activate},
    {"SwiGLU", Gated<Swish>, "alpha"},
    {"Swish", Ungated<Swish>, "alpha"},
    {"Tanh", Activate},
    {"ThresholdedRelu", Activate, "alpha"},
};

}  // namespace

Activation Activation::Named(std::string_view name) {
  for (const Activation& f : kActivations) {
    if (absl::EqualsIgnoreCase(f.name, name)) return f;
  }
  Reject("{} is no activation", Quoted(name));
}

std::span<const Rule> ActivationRules() { return kRules; }

}  // namespace rondo::onnx::lowering

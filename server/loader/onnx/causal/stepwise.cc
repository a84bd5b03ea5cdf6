// Operators that can only treat each step alone. Their rules say where each axis goes.
#include <algorithm>
#include <ranges>
#include <string>

#include "server/loader/onnx/causal/rule.h"

namespace rondo::onnx::causal {
namespace {

using Axis = std::optional<int64_t>;

std::vector<int64_t> AxesFrom(int64_t first, const Fact& x) {
  return std::views::iota(std::min(first, x.rank()), x.rank()) | std::ranges::to<std::vector>();
}

Facts Elementwise(Operation& op) {
  const int64_t rank = std::ranges::max(op.inputs | std::views::transform(&Fact::rank));
  return Stepwise(
      op, [&](size_t input, int64_t axis) -> Axis { return axis + rank - op.input(input).rank(); });
}

Facts Without(Operation& op, const std::vector<int64_t>& axes, bool keeps) {
  return Stepwise(op, [&](size_t input, int64_t axis) -> Axis {
    if (input > 0 || std::ranges::contains(axes, axis)) return std::nullopt;
    return keeps ? axis : axis - std::ranges::count_if(axes, [&](int64_t at) { return at < axis; });
  });
}

Facts Reduce(Operation& op) {
  std::vector axes = op.Axes("axes", 1, op.input().rank()).value_or(std::vector<int64_t>());
  if (axes.empty() && op.Int("noop_with_empty_axes", 0) == 0) axes = AxesFrom(0, op.input());
  return Without(op, axes, op.Int("keepdims", 1) != 0);
}

Facts Arg(Operation& op) { return Without(op, {op.Axis(0)}, op.Int("keepdims", 1) != 0); }

template <int64_t kAbsent>
Facts AlongAxis(Operation& op) {
  return StepwiseBut(op, std::vector{op.Axis(kAbsent)});
}

template <int64_t kFirst>
Facts OverAxesFrom(Operation& op) {
  return StepwiseBut(op, AxesFrom(kFirst, op.input()));
}

Facts OverChannels(Operation& op) {
  if (op.Int("training_mode", 0) != 0) return OverAxesFrom<0>(op);
  if (op.Int("spatial", 1) == 0) return OverAxesFrom<1>(op);
  return StepwiseBut(op, std::vector<int64_t>{1});
}

Facts Softmax(Operation& op) {
  return op.opset < 13 ? StepwiseBut(op, AxesFrom(op.Axis(1), op.input())) : AlongAxis<-1>(op);
}

// Its scale and bias are broadcast against the whole input.
Facts LayerNormalization(Operation& op) {
  const int64_t first = op.Axis(-1), rank = op.input().rank();
  return Stepwise(op, [&](size_t input, int64_t axis) -> Axis {
    axis += rank - op.input(input).rank();
    return axis < first ? Axis(axis) : std::nullopt;
  });
}

Facts MeanVarianceNormalization(Operation& op) {
  const auto axes = op.Axes("axes", 1, op.input().rank()).value_or(std::vector<int64_t>{0, 2, 3});
  return axes.empty() ? OverAxesFrom<0>(op) : StepwiseBut(op, axes);
}

Facts MatMul(Operation& op) {
  const int64_t rank = std::max(op.input(0).rank(), op.input(1).rank());
  return Stepwise(op, [&](size_t input, int64_t axis) -> Axis {
    const int64_t own = op.input(input).rank(), other = op.input(1 - input).rank();
    if (own == 1 || axis == own - 1 - static_cast<int64_t>(input)) return std::nullopt;
    return other == 1 ? std::min(axis, own - 2) : axis + rank - own;
  });
}

Facts Gemm(Operation& op) {
  return Stepwise(op, [&](size_t input, int64_t axis) -> Axis {
    if (input >= 2) return axis + 2 - op.input(input).rank();
    if (op.Int(input == 0 ? "transA" : "transB", 0) != 0) axis = 1 - axis;
    return axis == static_cast<int64_t>(input) ? Axis(axis) : std::nullopt;
  });
}

// A letter for each axis. Those of an ellipsis are numbers, counted from its end.
std::string Letters(std::string term, int64_t rank) {
  const size_t at = term.find("...");
  if (at == std::string::npos) return term;
  term.erase(at, 3);
  for (char number = 0; std::ssize(term) < rank; ++number) term.insert(at, 1, number);
  return term;
}

Facts Einsum(Operation& op) {
  std::string equation(op.Text("equation", ""));
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  if (arrow == std::string::npos) Decline("needs its equation to name the result's axes");
  std::vector<std::string> terms;
  int64_t dots = 0;
  for (const auto& written : std::string_view(equation).substr(0, arrow) | std::views::split(',')) {
    const std::string term(written.begin(), written.end());
    const int64_t rank = op.input(terms.size()).rank();
    if (term.contains("...")) dots = std::max(dots, rank + 3 - std::ssize(term));
    terms.push_back(Letters(term, rank));
  }
  std::string result = equation.substr(arrow + 2);
  result = Letters(result, std::ssize(result) - 3 + dots);
  return Stepwise(op, [&](size_t input, int64_t axis) -> Axis {
    if (input >= terms.size() || axis >= std::ssize(terms[input])) return std::nullopt;
    const char letter = terms[input][axis];
    if (!result.contains(letter) || std::ranges::count(terms[input], letter) > 1)
      return std::nullopt;
    return result.find(letter);
  });
}

Facts OneHot(Operation& op) {
  const int64_t added = AxisIndex(op.Int("axis", -1), op.input().rank() + 1);
  return Stepwise(op, [&](size_t input, int64_t axis) -> Axis {
    return input == 0 ? Axis(axis + (axis >= added ? 1 : 0)) : std::nullopt;
  });
}

// Indices with no steps would pick from the first step alone.
Facts GatherElements(Operation& op) {
  if (op.time() == nullptr || !op.input(1).as<Steps>()) Decline("needs steps in both its inputs");
  const int64_t picked = op.Axis(0);
  return Stepwise(op, [&](size_t /*input*/, int64_t axis) -> Axis {
    return axis == picked ? std::nullopt : Axis(axis);
  });
}

// By scales. With these coordinates, an axis whose scale is 1 stays as it is.
Facts Resize(Operation& op) {
  const Fact& scales = op.input(op.opset < 11 ? 1 : 2);
  const bool plain = IsAmong(op.Text("coordinate_transformation_mode", "half_pixel"),
                             "align_corners asymmetric half_pixel pytorch_half_pixel");
  if (!plain || !scales.constant || scales.type != DType::kF32 || !op.Ints("axes").empty() ||
      scales.shape != Shape{op.input().rank()}) {
    Decline("needs a constant scale for each axis");
  }
  const std::vector<float> factors = Decode(*scales.constant).view().ToFloats();
  if (op.time() == nullptr || factors[op.time()->axis] != 1)
    Decline("changes the rate of the steps");
  return StepwiseBut(op, {});
}

Facts Transpose(Operation& op) {
  std::vector<int64_t> order = AxesFrom(0, op.input());
  std::ranges::reverse(order);
  order = op.Axes("perm", 1, op.input().rank()).value_or(order);
  return Stepwise(op, [&](size_t /*input*/, int64_t axis) -> Axis {
    return std::ranges::find(order, axis) - order.begin();
  });
}

Facts Squeeze(Operation& op) {
  const std::vector axes = op.Axes("axes", 1, op.input().rank()).value_or(std::vector<int64_t>());
  if (axes.empty()) Decline("drops the axis of time where there is one step; name its axes");
  return Without(op, axes, false);
}

Facts Unsqueeze(Operation& op) {
  const int64_t rank = op.input().rank() + std::ssize(op.List("axes", 1).value_or(Sizes()));
  std::vector axes = op.Axes("axes", 1, rank).value_or(std::vector<int64_t>());
  std::ranges::sort(axes);
  return Stepwise(op, [&](size_t input, int64_t axis) -> Axis {
    for (const int64_t added : axes) axis += added <= axis ? 1 : 0;
    return input == 0 ? Axis(axis) : std::nullopt;
  });
}

constexpr Rule kRules[] = {
    {"Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr "
     "BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Expm1 Floor Gelu "
     "Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log "
     "Log1p Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink "
     "Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where "
     "Xor",
     Elementwise},
    {"ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
     "ReduceSum ReduceSumSquare",
     Reduce},
    {"ArgMax ArgMin", Arg},
    {"LpNormalization TopK", AlongAxis<-1>},
    {"Split", AlongAxis<0>},
    {"BatchNormalization LRN", OverChannels},
    {"DepthToSpace GroupNormalization InstanceNormalization SpaceToDepth", OverAxesFrom<1>},
    {"GlobalAveragePool GlobalLpPool GlobalMaxPool", OverAxesFrom<2>},
    {"Hardmax LogSoftmax Softmax", Softmax},
    {"LayerNormalization RMSNormalization", LayerNormalization},
    {"MeanVarianceNormalization", MeanVarianceNormalization},
    {"MatMul", MatMul},
    {"Gemm", Gemm},
    {"Einsum", Einsum},
    {"GatherElements", GatherElements},
    {"OneHot", OneHot},
    {"Resize", Resize},
    {"Transpose", Transpose},
    {"Squeeze", Squeeze},
    {"Unsqueeze", Unsqueeze},
};

}  // namespace

std::span<const Rule> StepwiseRules() { return kRules; }

}  // namespace rondo::onnx::causal

// Matrix products and Einsum.
#include <algorithm>
#include <map>
#include <string>

#include "base/text.h"
#include "server/loader/onnx/import/evaluator.h"

namespace rondo::onnx::lowering {
namespace {

// As numpy.matmul, which takes vectors too.
Value Multiplied(Emitter& b, const Value& left, const Value& right) {
  Value product = b.MatMul(left.rank() == 1 ? b.Unsqueeze(left, 0) : left,
                           right.rank() == 1 ? b.Unsqueeze(right, 1) : right);
  if (left.rank() == 1) product = b.At(product, product.rank() - 2, 0);
  if (right.rank() == 1) product = b.At(product, product.rank() - 1, 0);
  return product;
}

void MatMul(Operation& op) {
  op.CheckSameType(0, 2);
  op.GiveWrapped(Multiplied(op.b, op.InputFrom(0, 1), op.InputFrom(1, 1)));
}

void Gemm(Operation& op) {
  Emitter& b = op.b;
  op.CheckSameType(0, 3);
  const auto turned = [&](const Value& x, std::string_view flag) {
    return op.Int(flag, 0) != 0 && x.rank() > 1 ? b.MoveAxis(x, -2, -1) : x;
  };
  const double alpha = op.Float("alpha", 1), beta = op.Float("beta", 1);
  const Value left = turned(op.step.opset < 29 ? op.InputOf(0, 2) : op.InputFrom(0, 1), "transA");
  const Value right = turned(op.InputOf(1, 2), "transB");
  const Value product = b.IsConstant(right) ? Multiplied(b, left, b.Scaled(right, alpha))
                                            : b.Scaled(Multiplied(b, left, right), alpha);
  if (!op.HasInput(2) || beta == 0) return op.GiveWrapped(product);
  op.GiveWrapped(b.Plus(product, b.Broadcast(b.Scaled(op.input(2), beta), product.shape())));
}

// A letter's code. The axes of an ellipsis are negative, and count from its end.
using Labels = std::vector<int64_t>;

// `rank` counts the axes of the letters and of any ellipsis.
Labels LabelsOf(std::string_view term, int64_t rank) {
  const size_t dots = term.find("...");
  Labels labels;
  for (size_t at = 0; at < term.size(); ++at) {
    if (at == dots) {
      labels = Joined({labels, AxisRange(std::ssize(term) - 3 - rank, 0)});
      at += 2;
    } else if ((term[at] | ' ') >= 'a' && (term[at] | ' ') <= 'z') {
      labels.push_back(term[at]);
    } else {
      Reject("its equation has the term {}; a term is letters and one ellipsis", Quoted(term));
    }
  }
  if (std::ssize(labels) != rank) Reject("its term {} does not have {} axes", Quoted(term), rank);
  return labels;
}

struct Equation {
  explicit Equation(const Operation& op) {
    std::string text(op.Text("equation", ""));
    std::erase(text, ' ');
    const size_t arrow = std::min(text.find("->"), text.size());
    size_t first = 0;
    for (int64_t index = 0; index < op.inputs() && first <= arrow; ++index) {
      const size_t end = std::min(text.find(',', first), arrow);
      inputs.push_back(LabelsOf(text.substr(first, end - first), op.input(index).rank()));
      for (const int64_t label : inputs.back()) ++uses[label];
      first = end + 1;
    }
    if (std::ssize(inputs) != op.inputs() || first != arrow + 1) {
      Reject("its equation {} does not have a term for each input", Quoted(text));
    }
    for (const auto& [label, count] : uses) {
      if (label < 0 || (count == 1 && arrow == text.size())) output.push_back(label);
    }
    if (arrow == text.size()) return;
    const std::string term = text.substr(arrow + 2);
    output = LabelsOf(term, std::ssize(term) + (term.contains("...") ? std::ssize(output) - 3 : 0));
  }

  // Among all labels, in their order.
  int64_t AxisOf(int64_t label) const {
    if (!uses.contains(label)) Reject("its equation's output has a letter that no input has");
    return std::distance(uses.begin(), uses.find(label));
  }

  std::vector<Labels> inputs;
  Labels output;
  std::map<int64_t, int64_t> uses;
};

// With an axis for each label of the equation. A label that is repeated takes the diagonal.
Value Aligned(Emitter& b, const Equation& equation, Value x, const Labels& labels) {
  const int64_t rank = std::ssize(equation.uses);
  Axes order = AxisRange(0, x.rank());
  std::ranges::stable_sort(order, {}, [&](int64_t axis) { return labels[axis]; });
  x = b.Permute(x, order);
  Shape shape(rank, 1);
  for (int64_t index = std::ssize(order) - 1; index >= 0; --index) {
    const int64_t label = labels[order[index]], size = x.size(index);
    shape[equation.AxisOf(label)] = size;
    if (index == 0 || labels[order[index - 1]] != label) continue;
    if (x.size(index - 1) != size) Reject("it takes the diagonal of axes that differ in size");
    x = b.Slice(b.Regroup(x, index - 1, 2, {size * size}), index - 1, 0, size, size + 1);
  }
  return b.Reshape(x, shape);
}

// From left to right. Each label is summed over at the last input that has it.
void Einsum(Operation& op) {
  Emitter& b = op.b;
  op.CheckSameType(0, op.inputs());
  const Equation equation(op);
  std::map<int64_t, int64_t> left = equation.uses;
  Axes summed, order;
  Value result;
  for (int64_t index = 0; index < op.inputs(); ++index) {
    Axes done;
    for (const int64_t label : equation.inputs[index]) {
      if (--left[label] == 0 && !std::ranges::contains(equation.output, label))
        done.push_back(equation.AxisOf(label));
    }
    const Value x = Aligned(b, equation, op.input(index), equation.inputs[index]);
    result = index == 0     ? b.Total(x, done)
             : done.empty() ? b.Times(result, x)
                            : b.Contract(result, x, done);
    summed = Joined({summed, done});
  }
  for (const int64_t label : equation.output) order.push_back(equation.AxisOf(label));
  result = b.Permute(result, Joined({summed, order}));
  op.GiveWrapped(b.Regroup(result, 0, std::ssize(summed), {}));
}

constexpr Rule kRules[] = {
    {"Einsum", Einsum, "equation"},
    {"Gemm", Gemm, "alpha beta transA transB"},
    {"MatMul", MatMul},
};

}  // namespace

std::span<const Rule> ProductRules() { return kRules; }

}  // namespace rondo::onnx::lowering

#include "server/loader/onnx/stack/cell.h"

#include <absl/strings/ascii.h>

#include <utility>
#include <vector>

#include "base/format.h"
#include "base/text.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/stack/symbol.h"

namespace rondo::onnx::stack {
namespace {

// Of one direction, in lower case. Empty where the directions differ, or a gate has another.
std::vector<std::string> ActivationsOf(const Node& node) {
  std::vector<std::string> own = {"tanh"};
  if (node.op_type() != "RNN") own.insert(own.begin(), "sigmoid");
  if (node.op_type() == "LSTM") own.emplace_back("tanh");
  const Attribute* given = FindAttribute(node, "activations");
  for (int index = 0; given != nullptr && index < given->strings_size(); ++index) {
    const std::string name = absl::AsciiStrToLower(given->strings(index));
    if (node.op_type() == "RNN" && index == 0) own = {name};
    if (name != own[index % own.size()]) return {};
  }
  return own;
}

bool IsNative(const Node& node, const Attribute& attribute) {
  const std::string& name = attribute.name();
  if (name == "hidden_size" || name == "linear_before_reset") return true;
  if (name == "direction") return attribute.s() == "forward" || attribute.s() == "bidirectional";
  if (name == "layout") return attribute.i() == 0 || attribute.i() == 1;
  if (name == "input_forget") return attribute.i() == 0;
  // None of the native activations has a parameter.
  if (name == "activation_alpha" || name == "activation_beta") return true;
  if (name != "activations") return false;
  const std::vector<std::string> activations = ActivationsOf(node);
  return !activations.empty() &&
         (activations[0] == "tanh" || activations[0] == "relu" || activations[0] == "sigmoid");
}

// For each of PyTorch's gates, ONNX's: iofc becomes ifgo, and zrh becomes rzn.
std::vector<int64_t> GateOrder(const CellKind& kind) {
  if (kind.op == "LSTM") return {0, 2, 3, 1};
  return kind.op == "GRU" ? std::vector<int64_t>{1, 0, 2} : std::vector<int64_t>{0};
}

// The `block`th set of gates in `all`, each of which has `shape`.
rondo::Tensor TakeGates(const CellKind& kind, const rondo::Tensor& all, int64_t block,
                        Shape shape) {
  const std::vector<int64_t> order = GateOrder(kind);
  const int64_t bytes = Elements(shape) * SizeOf(all.type);
  shape[0] *= std::ssize(order);
  rondo::Tensor gates{all.type, std::move(shape)};
  for (const int64_t gate : order)
    gates.bytes.append(all.bytes, (block * std::ssize(order) + gate) * bytes, bytes);
  return gates;
}

}  // namespace

int64_t DirectionsOf(const Node& node) {
  const Attribute* direction = FindAttribute(node, "direction");
  return direction != nullptr && direction->s() == "bidirectional" ? 2 : 1;
}

CellKind ReadCellKind(const Node& node) {
  for (const Attribute& attribute : node.attribute()) {
    if (!IsNative(node, attribute))
      Decline("has a {} that a native one lacks", Quoted(attribute.name()));
  }
  return {.op = node.op_type(),
          .directions = DirectionsOf(node),
          .hidden = IntegerAttribute(node, "hidden_size", 0),
          .activation = node.op_type() == "RNN" ? ActivationsOf(node)[0] : "",
          .reset_before =
              node.op_type() == "GRU" && IntegerAttribute(node, "linear_before_reset", 0) == 0};
}

void AddCellWeights(const CellKind& kind, int64_t layer, int64_t inputs, const CellWeights& weights,
                    NamedTensors& tensors) {
  const auto& [w, r, b] = weights;
  const int64_t hidden = kind.hidden,
                gates = (Size{std::ssize(GateOrder(kind))} * Size{hidden}).factor;
  if (w.shape != Shape{kind.directions, gates, inputs} ||
      r.shape != Shape{kind.directions, gates, hidden} ||
      (b != nullptr && b->shape != Shape{kind.directions, 2 * gates})) {
    Decline("has weights that do not fit its attributes and its input");
  }
  const rondo::Tensor zeros = rondo::Tensor::Zeros(w.type, {kind.directions, 2 * gates});
  for (int64_t direction = 0; direction < kind.directions; ++direction) {
    const auto name = [&](const char* weight) {
      return Format("rnn.{}_l{}{}", weight, layer, direction == 0 ? "" : "_reverse");
    };
    tensors[name("weight_ih")] = TakeGates(kind, w, direction, {hidden, inputs});
    tensors[name("weight_hh")] = TakeGates(kind, r, direction, {hidden, hidden});
    tensors[name("bias_ih")] = TakeGates(kind, b ? *b : zeros, 2 * direction, {hidden});
    tensors[name("bias_hh")] = TakeGates(kind, b ? *b : zeros, 2 * direction + 1, {hidden});
  }
}

}  // namespace rondo::onnx::stack

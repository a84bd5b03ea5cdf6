#include "server/loader/onnx/stack/recogniser.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "base/text.h"
#include "server/loader/native_model.h"
#include "server/loader/onnx/file.h"
#include "server/loader/onnx/stack/constants.h"
#include "server/loader/onnx/stack/inputs.h"
#include "server/loader/onnx/stack/tracer.h"

namespace rondo::onnx {
namespace {

using Order = Binding::Order;
using Role = Binding::Role;
using Nodes = std::span<const Node* const>;

constexpr size_t kMostNodes = 1 << 14;

Status CheckOperators(Nodes nodes) {
  if (std::ranges::none_of(nodes, [](const Node* node) { return IsRecurrent(*node); }))
    return Invalid("it has no LSTM, GRU or RNN node");
  for (const Node* node : nodes) {
    if (!stack::HasRule(*node)) return Invalid("a native model has no {}", Quoted(node->op_type()));
  }
  if (nodes.size() > kMostNodes) return Invalid("it has more than {} nodes", kMostNodes);
  return {};
}

// One guess at the orders of x and of the states.
struct Attempt {
  Result<BareStack> Run(const Model& file, Nodes nodes, stack::Inputs inputs,
                        const NamedTensors& constants, const std::string& precision) {
    std::string subject = "its input";
    const auto prove = [&] {
      stack::Trace trace = stack::BeginTrace(inputs, x, states, constants);
      for (const Model::OperatorSet& set : file.opset_import()) {
        if (IsStandard(set)) trace.opset = set.version();
      }
      for (; followed < nodes.size(); ++followed) {
        subject = "its " + nodes[followed]->op_type();
        stack::Follow(*nodes[followed], trace);
      }
      for (const Value& output : file.graph().output()) {
        subject = "its output " + Quoted(output.name());
        inputs.bindings.push_back(trace.layers.Bind(output.name(), trace.Find(output.name())));
      }
      return std::move(trace.layers);
    };
    Result<stack::Layers> layers = graph::Catching(prove);
    if (!layers) return Invalid("{} {}", subject, layers.error().message);
    v1::ModelConfig config = layers->config();
    config.set_precision(precision);
    RONDO_ASSIGN(BareStack model, BuildStack(layers->TakeTensors(), config));
    model.bindings = std::move(inputs.bindings);
    return model;
  }

  Order x, states;
  size_t followed = 0;  // How many of the nodes.
};

// A native sequence carries its whole state, so the config's pairs must amount to just that.
Status HideState(const v1::ModelConfig& config, BareStack& model) {
  if (config.state().empty()) return {};
  int64_t carried = 0;
  for (const v1::StateConfig& pair : config.state()) {
    const auto take = [&](const std::string& name, bool input) {
      const auto found = std::ranges::find_if(model.bindings, [&](const Binding& at) {
        return at.name == name && at.is_input() == input && !at.carried;
      });
      Binding taken;
      if (found == model.bindings.end()) return taken;
      taken = *found;
      found->carried = true;
      return taken;
    };
    const Binding in = take(pair.input(), true), out = take(pair.output(), false);
    const bool alike = (in.role == Role::kH0 && out.role == Role::kHn) ||
                       (in.role == Role::kC0 && out.role == Role::kCn);
    if (!alike || in.first != out.first || in.count != out.count ||
        (in.count > 1 && in.order != out.order)) {
      return Invalid("its config pairs {} with what is not that state's next value",
                     Quoted(pair.input()));
    }
    carried += in.count;
  }
  if (model.spec.directions == 1 && carried == model.spec.count() * std::ssize(model.StateShapes()))
    return {};
  return Invalid("its config carries another state than a native sequence does");
}

}  // namespace

Result<BareStack> RecogniseStack(const Model& file, const v1::ModelConfig& config,
                                 int64_t memory_bytes) {
  const std::vector<const Node*> nodes = stack::VaryingNodes(file.graph());
  RONDO_TRY(CheckOperators(nodes));
  if (file.graph().output().empty()) return Invalid("it has no outputs");
  RONDO_ASSIGN(const stack::Inputs inputs, stack::GuessInputs(file.graph(), nodes));
  RONDO_ASSIGN(const NamedTensors constants, stack::FoldConstants(file, nodes, memory_bytes));
  Error reason;  // Of the first attempt that came furthest.
  size_t furthest = 0;
  for (const Order states : {Order::kNative, Order::kBatchFirst}) {
    for (const Order x : {Order::kNative, Order::kBatchFirst}) {
      Attempt attempt{x, states};
      Result<BareStack> model = attempt.Run(file, nodes, inputs, constants, config.precision());
      if (model) {
        RONDO_TRY(HideState(config, *model));
        return model;
      }
      if (reason.message.empty() || attempt.followed > furthest) reason = model.error();
      furthest = std::max(furthest, attempt.followed);
    }
  }
  return std::unexpected(reason);
}

}  // namespace rondo::onnx

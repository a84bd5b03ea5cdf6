#include "server/model/stack/network.h"

#include <array>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "kernels/accuracy.h"

namespace rondo {
namespace {

using std::ranges::elements_of;

StackSpec WithPrecision(StackSpec spec, DType precision) {
  spec.precision = precision;
  return spec;
}

std::string Describe(std::span<const Operation> operations) {
  constexpr std::array kActivations = {"relu", "tanh", "sigmoid", "softmax", "log_softmax"};
  std::string text;
  for (const Operation& operation : operations) {
    if (const auto* linear = std::get_if<Linear>(&operation)) {
      text +=
          Format("  linear {} -> {}\n", linear->weight.extent.columns, linear->weight.extent.rows);
    } else if (const auto* activation = std::get_if<Activation>(&operation)) {
      text += Format("  {}\n", kActivations.at(std::to_underlying(*activation)));
    } else {
      text += "  last step\n";
    }
  }
  return text;
}

}  // namespace

Network::Trace::Trace(const Network& network, Packing order, Pass last, const TrainingNotes& notes,
                      uint32_t key)
    : packing(std::move(order)),
      before{.pass = last, .dropout = notes.dropout_before, .key = NextKey(key, 0)},
      after{.pass = last, .dropout = notes.dropout_after, .key = NextKey(key, 1)},
      stack(network.stack_, packing,
            {.pass = last, .dropout = {notes.dropout_between_layers, NextKey(key, 2)}}) {}

Network::Network(Backend& backend, const BareStack& model, DType precision)
    : model_(model),
      backend_(backend),
      stack_(backend, WithPrecision(model.spec, precision)),
      before_(backend, model.before),
      after_(backend, model.after) {}

Resumable Network::Load() {
  if (model_.embedding) {
    embedding_ = backend_.Upload(model_.embedding->values, model_.embedding->extent);
  }
  for (const LayerWeights& weights : model_.weights) {
    co_yield {};
    co_yield elements_of(stack_.AddLayer(weights));
    if (!backend_.ok()) co_return;
  }
}

Resumable Network::Replace(ParameterSource parameters) {
  if (model_.embedding) backend_.Copy(parameters(model_.embedding->name), embedding_);
  before_.Replace(parameters);
  after_.Replace(parameters);
  for (const auto& [index, names] : std::views::enumerate(model_.weight_names)) {
    PerWeight<Matrix> weights;
    for (const Weight weight : kWeights) weights[weight] = parameters(names[weight]);
    stack_.Replace(index, weights);
    co_yield {};
  }
}

std::string Network::Explain(int64_t streams, bool fused) const {
  const StackSpec& spec = model_.spec;
  std::string text = Format("a bare stack, of {} multiply-adds for each step:\n", model_.work());
  if (const auto& table = model_.embedding)
    text += Format("  embedding {} -> {}\n", table->extent.rows, table->extent.columns);
  text += Describe(model_.before);
  text +=
      Format("  {} {} -> {} in {}: {} layers, {} directions\n", Name(spec.cell), spec.input_size,
             spec.output_size(), NameOfPrecision(spec.precision), spec.layers, spec.directions);
  text += Describe(model_.after);
  return text + Format("kernels for {} streams:\n  one step: {}\n  forward: {}\n  backward: {}\n",
                       streams, fused ? "fused" : kernel(Pass::kForward, streams, 1),
                       kernel(Pass::kForward, streams, Layer::kMaxSteps),
                       kernel(Pass::kBackward, streams, Layer::kMaxSteps));
}

Resumable Network::GatherState(const Batch& batch, Ports ports, StateBuffers& to) const {
  co_yield elements_of(batch.Gather(ports[0], Batch::Rows::kStates, model_.spec.h_size(), to.h));
  co_yield elements_of(batch.Gather(ports[1], Batch::Rows::kStates, model_.spec.c_size(), to.c));
}

Resumable Network::ScatterState(const Batch& batch, const StateBuffers& from, Ports ports) {
  co_yield elements_of(batch.Scatter(from.h, Batch::Rows::kStates, ports[0]));
  co_yield elements_of(batch.Scatter(from.c, Batch::Rows::kStates, ports[1]));
}

Resumable Network::Forward(const Batch& batch, State state, Trace& trace) const {
  if (batch.has_token_ids()) {
    trace.ids = batch.TokenIds();
    trace.x = backend_.Allocate(DType::kF32, {std::ssize(trace.ids), embedding_.columns});
    backend_.Copy(embedding_, trace.x, {.from_rows = backend_.Upload(trace.ids)});
  } else {
    co_yield elements_of(batch.GatherX(model_.input_size(), trace.x));
  }
  if (model_.last_step()) {
    trace.after.last_tokens = trace.last_tokens = backend_.Upload(batch.LastTokens());
  }
  co_yield elements_of(before_.Forward(trace.x, trace.before));
  co_yield elements_of(trace.stack.Forward(trace.before.values.back(), state));
  co_yield elements_of(after_.Forward(trace.stack.y(), trace.after));
}

Resumable Network::Backward(const Batch& batch, Buffer& gradient, Trace& trace,
                            const GradientSums& sums) const {
  GradientSink sink;
  if (sums) {
    sink = [&](const std::string& name, const Matrix& own) {
      const Matrix sum = sums(name, {own.rows, own.columns});
      if (!sum.empty()) backend_.Copy(own, sum, {.add = true});
    };
  }
  StateBuffers dstate;
  co_yield elements_of(GatherState(batch, {"dhn", "dcn"}, dstate));
  trace.stack.set_weight_gradients(sink != nullptr);
  co_yield elements_of(after_.Backward(gradient, trace.after, sink));
  co_yield elements_of(trace.stack.Backward(gradient, dstate.state()));
  gradient = trace.stack.TakeDx();
  co_yield elements_of(before_.Backward(gradient, trace.before, sink));
  if (!backend_.ok()) co_return;
  co_yield elements_of(batch.Scatter(gradient, Batch::Rows::kTokens, "dx"));
  co_yield elements_of(ScatterState(batch, dstate, {"dh0", "dc0"}));
  if (!sums) co_return;
  for (const auto& [index, names] : std::views::enumerate(model_.weight_names)) {
    for (const Weight weight : kWeights) sink(names[weight], trace.stack.gradients(index)[weight]);
  }
  if (!model_.embedding || !batch.has_token_ids()) co_return;
  const Matrix sum = sums(model_.embedding->name, model_.embedding->extent);
  if (!sum.empty()) AddEmbeddingGradient(gradient, trace, sum);
}

void Network::AddEmbeddingGradient(const Matrix& dx, const Trace& trace, const Matrix& to) const {
  std::vector<int32_t> rows = trace.ids;
  std::ranges::replace(rows, model_.padding_id.value_or(-1), -1);
  backend_.AddRows(dx, rows, to);
}

}  // namespace rondo

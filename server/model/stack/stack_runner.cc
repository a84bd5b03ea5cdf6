#include "server/model/stack/stack_runner.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <utility>

#include "server/model/stack/network.h"
#include "server/model/stack/state_store.h"

namespace rondo {
namespace {

using std::ranges::elements_of;
using Rows = Batch::Rows;

// The weight gradients that one call wants. A tensor that serves twice gets the sum.
class WeightGradients {
 public:
  WeightGradients(Backend& backend, const Call& call) : backend_(backend), call_(call) {}

  bool Wants(const std::string& parameter) const {
    return call_.outputs.contains(GradientName(parameter));
  }

  // Zeros at first.
  const Matrix& SumOf(const std::string& parameter, Extent extent) {
    Buffer& sum = sums_[GradientName(parameter)];
    if (sum.data == nullptr) sum = backend_.Zeros(extent);
    return sum;
  }

  void Add(const std::string& parameter, const Matrix& gradient) {
    if (!Wants(parameter) || !backend_.ok()) return;
    backend_.Copy(gradient, SumOf(parameter, {gradient.rows, gradient.columns}), {.add = true});
  }

  Resumable WriteTo(const Batch& batch, NamedTensors& reply) const {
    for (const auto& [name, sum] : sums_) co_yield elements_of(batch.Take(sum, reply.at(name)));
  }

 private:
  Backend& backend_;
  const Call& call_;
  std::map<std::string, Buffer> sums_;
};

// Runs `work`, and adds to `bytes` what it leaves in use. Other work takes its turn at each pause.
Resumable Metered(Resumable work, const Pool& pool, int64_t& bytes) {
  bytes -= pool.bytes_in_use();
  for (const Pause pause : work) {
    bytes += pool.bytes_in_use();
    co_yield pause;
    bytes -= pool.bytes_in_use();
  }
  bytes += pool.bytes_in_use();
}

// With one step, taking the last changes nothing.
std::vector<FusedStep::Dense> ForOneStep(std::span<const Operation> operations) {
  std::vector<FusedStep::Dense> layers;
  for (const Operation& operation : operations) {
    if (const auto* linear = std::get_if<Linear>(&operation)) {
      layers.push_back({linear->weight.extent, linear->weight.values, linear->bias.values});
    } else if (const auto* activation = std::get_if<Activation>(&operation)) {
      layers.push_back({.activation = *activation});
    }
  }
  return layers;
}

class StackRunner : public ModelRunner {
 public:
  StackRunner(Backend& backend, const Model& model)
      : model_(model),
        stack_(model.stack()),
        backend_(backend),
        network_(backend, stack_, model.precision),
        store_(backend, stack_.spec) {}

  Resumable Load() override {
    co_yield elements_of(network_.Load());
    if (!backend_.ok()) co_return;
    if (stack_.spec.directions == 1) {
      co_yield {};
      step_ = backend_.MakeFusedStep(
          {ForOneStep(stack_.before), stack_.spec, stack_.weights, ForOneStep(stack_.after)});
    }
    // A lone step and each pass run once, so that no request loads their kernels.
    for (const auto& [pass, steps] :
         {std::pair(Pass::kForward, 1), {Pass::kForward, 2}, {Pass::kBackward, 2}}) {
      const Tensor x = Tensor::Zeros(DType::kF32, {steps, 1, stack_.input_size()});
      Request request{pass, x.view()};
      if (pass == Pass::kBackward) request.gradients = {"dx"};
      const Result<Call> call = Call::Check(model_, request, {});
      if (!backend_.Record(call.transform([](auto&) {}))) co_return;
      const std::array calls = {&*call};
      Reply reply;
      co_yield elements_of(Run(calls, {&reply, 1}));
    }
  }

  std::string_view kernel(Pass pass, int64_t batch, int64_t steps) const override {
    return network_.kernel(pass, batch, steps);
  }
  std::string_view KernelFor(std::span<const Call* const> calls) const override {
    return Fuses(calls) ? "fused" : ModelRunner::KernelFor(calls);
  }

  std::string Explain(const Call& /*call*/, int64_t streams) override {
    return network_.Explain(streams, step_ && streams <= step_->max_batch());
  }

  Resumable Run(std::span<const Call* const> calls, std::span<Reply> replies) override {
    const Call& first = *calls[0];
    const bool forward = first.pass == Pass::kForward;
    const bool resumes = !forward && first.kept != nullptr;
    std::unique_ptr<KeptPass> owner =
        resumes ? std::move(*first.kept)
                : std::make_unique<Network::Trace>(network_, Batch::PackingOf(calls),
                                                   first.kept ? Pass::kBackward : first.pass);
    auto& pass = static_cast<Network::Trace&>(*owner);
    const Batch batch(backend_, calls, replies, pass.packing, stack_.spec.count());
    co_yield elements_of(batch.MakeReplies());
    if (Fuses(calls)) {
      co_yield elements_of(Step(calls, replies, batch));
      co_return;
    }
    if (!resumes) {
      co_yield elements_of(
          Metered(Forward(calls, replies, batch, pass), backend_.pool(), pass.bytes));
    }
    if (!backend_.ok()) co_return;
    if (!forward) {
      co_yield elements_of(Backward(*calls[0], replies[0].tensors, batch, pass));
    } else if (first.kept != nullptr) {
      *first.kept = std::move(owner);
    }
  }

 private:
  bool Fuses(std::span<const Call* const> calls) const {
    const Call& first = *calls[0];
    if (!step_ || first.pass != Pass::kForward || first.kept != nullptr) return false;
    int64_t batch = 0;
    for (const Call* call : calls) {
      if (std::ranges::count(call->lengths, 1) != call->batch()) return false;
      batch += call->batch();
    }
    return batch > 0 && batch <= step_->max_batch();
  }

  Resumable LoadState(const Batch& batch, StateStore::Visit& slots, Buffer& h, Buffer& c) {
    const StackSpec& spec = stack_.spec;
    if (slots.loads_all()) {
      const int64_t rows = spec.count() * batch.packing().batch();
      h = backend_.Allocate(DType::kF32, {rows, spec.h_size()});
      c = backend_.Allocate(DType::kF32, {rows, spec.c_size()});
    } else {
      co_yield elements_of(batch.Gather("h0", Rows::kStates, spec.h_size(), h));
      co_yield elements_of(batch.Gather("c0", Rows::kStates, spec.c_size(), c));
    }
    slots.Load({h, c});
  }

  static Resumable SaveState(const Batch& batch, StateStore::Visit& slots, State state,
                             std::span<Reply> replies) {
    co_yield elements_of(batch.Scatter(state.h, Rows::kStates, "hn"));
    co_yield elements_of(batch.Scatter(state.c, Rows::kStates, "cn"));
    slots.Save(state, replies);
  }

  // Every row has one step.
  Resumable Step(std::span<const Call* const> calls, std::span<Reply> replies, const Batch& batch) {
    StateStore::Visit slots(store_, calls, batch.packing());
    const auto run = [&](const StateStore::Visit::Rows& rows) {
      const Staged x = batch.StageX(stack_.input_size());
      Staged y = batch.StageY(stack_.output_size());
      StepArguments arguments{x, {}, rows.state.h, rows.state.c, rows.from, rows.to, y};
      if (batch.has_token_ids())
        arguments.x_rows = std::exchange(arguments.x, network_.embedding());
      if (backend_.ok()) step_->Run(arguments);
      return y;
    };
    if (slots.stays() && !batch.Wants("hn") && !batch.Wants("cn")) {
      const Staged y = run(slots.InStore(replies));
      slots.ExportFromStore();
      batch.TakeY(y, network_.y_rows());
      co_return slots.TakeExports(replies);
    }
    Buffer h, c;
    co_yield elements_of(LoadState(batch, slots, h, c));
    batch.TakeY(run({{h, c}}), network_.y_rows());
    if (backend_.ok()) co_yield elements_of(SaveState(batch, slots, {h, c}, replies));
  }

  Resumable Forward(std::span<const Call* const> calls, std::span<Reply> replies,
                    const Batch& batch, Network::Trace& pass) {
    Buffer h, c;
    StateStore::Visit slots(store_, calls, pass.packing);
    co_yield elements_of(LoadState(batch, slots, h, c));
    co_yield elements_of(network_.Forward(batch, {h, c}, pass));
    if (!backend_.ok() || calls[0]->pass != Pass::kForward) co_return;
    co_yield elements_of(batch.Scatter(pass.y(), network_.y_rows(), "y"));
    co_yield elements_of(SaveState(batch, slots, {h, c}, replies));
  }

  // `first` is the batch's first call, and its only one where weight gradients are wanted.
  Resumable Backward(const Call& first, NamedTensors& reply, const Batch& batch,
                     Network::Trace& pass) {
    WeightGradients gradients(backend_, first);
    GradientSink sink;
    if (first.weight_gradients)
      sink = [&](auto& name, auto& gradient) { gradients.Add(name, gradient); };
    Buffer gradient, dh, dc;
    co_yield elements_of(batch.Gather("dy", network_.y_rows(), stack_.output_size(), gradient));
    co_yield elements_of(batch.Gather("dhn", Rows::kStates, stack_.spec.h_size(), dh));
    co_yield elements_of(batch.Gather("dcn", Rows::kStates, stack_.spec.c_size(), dc));
    co_yield elements_of(network_.Backward(gradient, {dh, dc}, pass, sink));
    if (!backend_.ok()) co_return;
    co_yield elements_of(batch.Scatter(gradient, Rows::kTokens, "dx"));
    co_yield elements_of(batch.Scatter(dh, Rows::kStates, "dh0"));
    co_yield elements_of(batch.Scatter(dc, Rows::kStates, "dc0"));
    if (stack_.embedding && first.token_ids && gradients.Wants(stack_.embedding->name)) {
      network_.AddEmbeddingGradient(
          gradient, pass, gradients.SumOf(stack_.embedding->name, stack_.embedding->extent));
    }
    co_yield elements_of(gradients.WriteTo(batch, reply));
  }

  const Model& model_;
  const BareStack& stack_;
  Backend& backend_;
  Network network_;
  StateStore store_;
  std::unique_ptr<FusedStep> step_;  // Or null.
};

}  // namespace

std::unique_ptr<ModelRunner> MakeStackRunner(Backend& backend, const Model& model) {
  return std::make_unique<StackRunner>(backend, model);
}

}  // namespace rondo

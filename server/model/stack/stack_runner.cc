#include "server/model/stack/stack_runner.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <optional>
#include <ranges>
#include <utility>

#include "server/model/stack/batch_states.h"
#include "server/model/stack/live_steps.h"
#include "server/model/stack/network.h"

namespace rondo {
namespace {

using std::ranges::elements_of;

// The weight gradients that one call wants. A tensor that serves twice gets the sum.
class WeightGradients {
 public:
  WeightGradients(Backend& backend, const Call& call) : backend_(backend), call_(call) {}

  // As GradientSums. Zeros at first.
  Matrix SumOf(const std::string& parameter, Extent extent) {
    const std::string name = GradientName(parameter);
    if (!call_.outputs.contains(name) || !backend_.ok()) return {};
    Buffer& sum = sums_[name];
    if (sum.data == nullptr) sum = backend_.Zeros(extent);
    return sum;
  }

  Resumable WriteTo(const Batch& batch, NamedTensors& reply) const {
    for (const auto& [name, sum] : sums_) co_yield elements_of(batch.Take(sum, reply.at(name)));
  }

 private:
  Backend& backend_;
  const Call& call_;
  std::map<std::string, Buffer> sums_;
};

// A last-step layer is left out: each step of a row then writes the same row of y.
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
        table_(MakeStateTable(backend, stack_.spec)) {}

  Resumable Load() override {
    co_yield elements_of(network_.Load());
    if (!backend_.ok()) co_return;
    // A fused step finds a token's row by 32 bits.
    if (stack_.spec.directions == 1 && network_.embedding().size() <= UINT32_MAX) {
      co_yield {};
      step_ = backend_.MakeFusedStep(
          {ForOneStep(stack_.before), stack_.spec, stack_.weights, ForOneStep(stack_.after)});
      if (step_) live_.emplace(backend_, model_, *step_, table_, network_.embedding());
    }
    // A lone step and each pass run once, so that no request loads their kernels.
    for (const auto& [pass, steps] :
         {std::pair(Pass::kForward, 1), {Pass::kForward, 2}, {Pass::kBackward, 2}}) {
      if (pass == Pass::kBackward && !CheckHasGradients(model_)) continue;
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
    if (pass == Pass::kBackward && model_.precision == DType::kI8) return "";
    return network_.kernel(pass, batch, steps);
  }
  std::string_view KernelFor(std::span<const Call* const> calls) const override {
    return calls[0]->staged || Fuses(calls) ? "fused" : ModelRunner::KernelFor(calls);
  }

  Resumable Explain(const Call& /*call*/, int64_t streams, std::string& text) override {
    text = network_.Explain(streams, step_ && streams <= step_->max_batch());
    co_return;
  }

  void Stage(Call& call) override {
    if (live_) live_->Stage(call);
  }
  bool Launch(std::span<const Call* const> calls) override { return live_ && live_->Launch(calls); }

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
    BatchStates states(backend_, table_, stack_.spec, calls, replies, pass.packing);
    if (Fuses(calls)) {
      co_yield elements_of(Step(batch, states));
      co_return;
    }
    if (!resumes) {
      co_yield elements_of(
          CountingBytes(Forward(batch, states, pass, forward), backend_.pool(), pass.bytes));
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
    const int64_t widest = std::max(stack_.input_size(), stack_.output_size());
    return batch > 0 && batch <= step_->max_batch() &&
           batch * widest * SizeOf(DType::kF32) <= Staged::kMostInPlace;
  }

  Resumable LoadState(const Batch& batch, BatchStates& states, StateBuffers& to) {
    if (states.has_all()) {
      const int64_t rows = stack_.spec.count() * batch.packing().batch();
      to = {backend_.Allocate(DType::kF32, {rows, stack_.spec.h_size()}),
            backend_.Allocate(DType::kF32, {rows, stack_.spec.c_size()})};
    } else {
      co_yield elements_of(network_.GatherState(batch, {"h0", "c0"}, to));
    }
    states.Load(to.state());
  }

  static Resumable SaveState(const Batch& batch, BatchStates& states, const StateBuffers& from) {
    co_yield elements_of(Network::ScatterState(batch, from, {"hn", "cn"}));
    states.Save(from.state());
    states.Export();
    states.Commit();
  }

  // Gives y. Each row writes the state that it reads.
  Staged StepInPlace(const Batch& batch, const State& state) {
    const auto count = static_cast<int32_t>(batch.packing().batch());
    const int64_t inputs = stack_.input_size(), outputs = stack_.output_size();
    const std::vector<int32_t> ids =
        batch.has_token_ids() ? batch.TokenIds() : std::vector<int32_t>();
    const Staged x = ids.empty() ? batch.StageX(inputs) : Staged{network_.embedding()};
    Staged y = batch.StageY(outputs);
    const Staged rows = backend_.Stage(DType::kI32, {count, sizeof(StepRow) / sizeof(int32_t)});
    for (int32_t row = 0; row < count; ++row) {
      rows.row<StepRow>()[row] = {static_cast<uint32_t>((ids.empty() ? row : ids[row]) * inputs),
                                  static_cast<uint32_t>(row * outputs), row, row};
    }
    step_->Run({rows.row<StepRow>(),
                {count},
                x,
                y,
                state.h.Rows(0, count),
                state.c.Rows(0, count),
                count * state.h.stride});
    return y;
  }

  // Every row has one step.
  Resumable Step(const Batch& batch, BatchStates& states) {
    StateBuffers own;
    co_yield elements_of(LoadState(batch, states, own));
    batch.TakeY(StepInPlace(batch, own.state()), network_.y_rows());
    if (backend_.ok()) co_yield elements_of(SaveState(batch, states, own));
  }

  // `answers` is whether it is the batch's last pass.
  Resumable Forward(const Batch& batch, BatchStates& states, Network::Trace& pass, bool answers) {
    StateBuffers own;
    co_yield elements_of(LoadState(batch, states, own));
    co_yield elements_of(network_.Forward(batch, own.state(), pass));
    if (!backend_.ok() || !answers) co_return;
    co_yield elements_of(batch.Scatter(pass.y(), network_.y_rows(), "y"));
    co_yield elements_of(SaveState(batch, states, own));
  }

  // `first` is the batch's first call, and its only one where weight gradients are wanted.
  Resumable Backward(const Call& first, NamedTensors& reply, const Batch& batch,
                     Network::Trace& pass) {
    WeightGradients gradients(backend_, first);
    GradientSums sums;
    if (first.weight_gradients) sums = std::bind_front(&WeightGradients::SumOf, &gradients);
    Buffer gradient;
    co_yield elements_of(batch.Gather("dy", network_.y_rows(), stack_.output_size(), gradient));
    co_yield elements_of(network_.Backward(batch, gradient, pass, sums));
    if (backend_.ok()) co_yield elements_of(gradients.WriteTo(batch, reply));
  }

  const Model& model_;
  const BareStack& stack_;
  Backend& backend_;
  Network network_;
  engine::StateTable table_;
  std::unique_ptr<FusedStep> step_;  // Or null.
  std::optional<LiveSteps> live_;    // Where it has the step.
};

}  // namespace

std::unique_ptr<ModelRunner> MakeStackRunner(Backend& backend, const Model& model) {
  return std::make_unique<StackRunner>(backend, model);
}

}  // namespace rondo

// Trains a bare stack.
#include <functional>
#include <ranges>

#include "base/text.h"
#include "server/model/stack/network.h"
#include "server/model/training/training_runner.h"

namespace rondo {
namespace {

using std::ranges::elements_of;
using Rows = Batch::Rows;

bool EndsInSoftmax(const BareStack& stack) {
  for (const Operation& operation : stack.after | std::views::reverse) {
    if (std::holds_alternative<LastStep>(operation)) continue;
    const auto* activation = std::get_if<Activation>(&operation);
    return activation != nullptr && *activation == Activation::kSoftmax;
  }
  return false;
}

std::vector<int32_t> RowsOfY(const Model& model, const Call& call) {
  if (!model.signature.last_step) return RowsWithSteps(call, 1);
  std::vector<int32_t> rows;
  for (int32_t row = 0; row < call.batch(); ++row) {
    if (call.lengths[row] > 0) rows.push_back(row);
  }
  return rows;
}

class StackTrainer final : public TrainingRunner {
 public:
  StackTrainer(Backend& backend, const Model& model, const TrainerState& state)
      : TrainingRunner(backend, state),
        model_(model),
        network_(backend, model.stack(), state.precision) {}

  Resumable Load() override { return network_.Load(); }
  std::string_view kernel(Pass pass, int64_t batch, int64_t steps) const override {
    return network_.kernel(pass, batch, steps);
  }

  Status Begin(TrainStep& step, Call& call) const override {
    call.train_step = &step;
    if (call.pass == Pass::kForward) return {};
    const Shape y = call.outputs.extract("y").mapped();
    call.bytes -= Elements(y) * SizeOf(DType::kF32);
    if (!step.loss) return {};
    if (!step.loss->output.empty() && step.loss->output != "y")
      return Invalid("model {} takes a loss of y alone, not of {}", Quoted(model_.name),
                     Quoted(step.loss->output));
    RONDO_ASSIGN(
        step.mean,
        MeanLoss::Check(*step.loss, model_,
                        {y, RowsOfY(model_, call), EndsInSoftmax(model_.stack())}, step.targets));
    return {};
  }

  Resumable Run(std::span<const Call* const> calls, std::span<Reply> replies) override {
    TrainStep& step = *calls[0]->train_step;
    const Pass last = calls[0]->pass;
    co_yield elements_of(network_.Replace(std::bind_front(&FlatParameters::weight, &parameters())));
    const TrainingNotes no_dropout;
    Network::Trace trace(network_, Batch::PackingOf(calls), last,
                         step.key ? model_.training : no_dropout, step.key.value_or(0));
    const Batch batch(backend(), calls, replies, trace.packing, model_.stack().spec.count());
    StateBuffers states;
    co_yield elements_of(network_.GatherState(batch, {"h0", "c0"}, states));
    co_yield elements_of(network_.Forward(batch, states.state(), trace));
    Buffer losses;
    if (backend().ok() && last == Pass::kBackward)
      co_yield elements_of(Backward(batch, step, trace, losses));
    if (!backend().ok()) co_return;

    // The host first waits for the device here.
    co_yield elements_of(batch.MakeReplies());
    co_yield elements_of(Network::ScatterState(batch, states, {"hn", "cn"}));
    if (last == Pass::kForward) {
      co_yield elements_of(batch.Scatter(trace.y(), network_.y_rows(), "y"));
    } else {
      Update(step, losses);
    }
  }

 private:
  Resumable Backward(const Batch& batch, const TrainStep& step, Network::Trace& trace,
                     Buffer& losses) {
    const Rows rows = network_.y_rows();
    const Matrix& y = trace.y();
    Buffer gradient;
    if (step.mean) {
      Buffer targets, wide;
      if (OfClasses(step.mean->each)) {
        targets = backend().Upload(batch.Classes(rows));
      } else if (step.targets) {
        co_yield elements_of(
            batch.Gather("targets", rows, step.mean->target_width(y.columns), targets));
      }
      step.mean->Score(backend(), backend().Dense(y, DType::kF32, wide), targets, gradient, losses);
    } else {
      co_yield elements_of(batch.Gather("dy", rows, y.columns, gradient));
    }
    parameters().ZeroGradients();
    const GradientSums sums = [&](const std::string& name, Extent) {
      return parameters().gradient(name);
    };
    co_yield elements_of(network_.Backward(batch, gradient, trace, sums));
  }

  const Model& model_;
  Network network_;
};

}  // namespace

std::unique_ptr<TrainingRunner> MakeStackTrainer(Backend& backend, const Model& model,
                                                 const TrainerState& state) {
  return std::make_unique<StackTrainer>(backend, model, state);
}

}  // namespace rondo

#include "server/model/gradients/gradient_runner.h"

#include <algorithm>
#include <utility>

#include "kernels/turn.h"
#include "server/model/differentiable.h"
#include "server/model/gradients/passes.h"

namespace rondo {
namespace {

using std::ranges::elements_of;

FlatLayout LayoutOf(const Differentiable& graph) {
  FlatLayout layout;
  for (const auto& [name, weight] : graph.weights) layout.Add(name, weight.shape);
  return layout;
}

class GradientRunner final : public ModelRunner {
 public:
  GradientRunner(Backend& backend, const Model& model, std::unique_ptr<ModelRunner> other)
      : backend_(backend),
        model_(model),
        other_(std::move(other)),
        passes_(backend, model, model.precision, LayoutOf(*model.differentiable)) {}

  Status Compile() override { return other_->Compile(); }
  Resumable Load() override { return other_->Load(); }
  Resumable Explain(const Call& call, int64_t streams, std::string& text) override {
    return other_->Explain(call, streams, text);
  }

  Result<bool> Ready(Call& call) override {
    if (!call.graph_pass) return other_->Ready(call);
    Foresee(call);
    return passes_.Ready(call);
  }
  Status Prepare(Call& call, const std::function<bool()>& abandoned) override {
    return call.graph_pass ? passes_.Prepare(call) : other_->Prepare(call, abandoned);
  }

  std::string_view kernel(Pass pass, int64_t batch, int64_t steps) const override {
    return other_->kernel(model_.is_stack() ? pass : Pass::kForward, batch, steps);
  }
  std::string_view KernelFor(std::span<const Call* const> calls) const override {
    return calls[0]->graph_pass ? "graph" : other_->KernelFor(calls);
  }

  Resumable Run(std::span<const Call* const> calls, std::span<Reply> replies) override {
    return calls[0]->graph_pass ? Run(*calls[0], replies[0]) : other_->Run(calls, replies);
  }

 private:
  // A tape is kept for the gradients that the last one was spent on. Where others are then asked
  // for, the pass runs forward again.
  void Foresee(Call& call) {
    if (call.kept == nullptr) return;
    PassShape& shape = call.graph_pass->shape;
    const std::scoped_lock lock(mutex_);
    if (call.pass == Pass::kBackward) last_spent_ = shape;
    if (!last_spent_ || last_spent_->as_y != shape.as_y) {
      Call all = call;
      all.graph_pass = std::make_shared<GraphPass>(*call.graph_pass);
      std::ignore = AskForGradients(model_, {}, all);
      shape.wanted = all.graph_pass->shape.wanted;
      shape.seeded[0] = true;
      return;
    }
    shape.seeded = last_spent_->seeded;
    shape.wanted = last_spent_->wanted;
  }

  Resumable LoadWeights() {
    Buffer weights = backend_.Zeros({1, passes_.layout().size});
    for (const auto& [name, weight] : model_.differentiable->weights) {
      if (Turn::IsOver()) co_yield {};
      backend_.Upload(weight.values->data(), passes_.layout().Within(weights, name));
    }
    // Another call may have loaded them during a pause.
    if (backend_.ok() && !weights_) weights_ = std::move(weights);
  }

  Resumable Run(const Call& call, Reply& reply) {
    if (!weights_) co_yield elements_of(LoadWeights());
    if (!backend_.ok()) co_return;
    const bool forward = call.pass == Pass::kForward;
    std::unique_ptr<PassRun> run;
    if (!forward && call.kept != nullptr) run.reset(static_cast<PassRun*>(call.kept->release()));
    if (!run || run->compiled != call.preparation) {
      run.reset();
      int64_t bytes = 0;
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): they are uploaded above.
      const Matrix& weights = weights_.value();
      co_yield elements_of(
          CountingBytes(passes_.Forward(call, weights, run), backend_.pool(), bytes));
      run->bytes = bytes;
    }
    if (backend_.ok() && !forward) co_yield elements_of(passes_.Backward(call, *run));
    if (backend_.ok()) co_yield elements_of(passes_.Answer(call, *run, reply));
    if (forward && call.kept != nullptr) *call.kept = std::move(run);
  }

  Backend& backend_;
  const Model& model_;
  std::unique_ptr<ModelRunner> other_;
  GraphPasses passes_;
  std::optional<Buffer> weights_;

  std::mutex mutex_;  // Guards the one below.
  std::optional<PassShape> last_spent_;
};

}  // namespace

std::unique_ptr<ModelRunner> WithGradients(Backend& backend, const Model& model,
                                           std::unique_ptr<ModelRunner> runner) {
  return std::make_unique<GradientRunner>(backend, model, std::move(runner));
}

}  // namespace rondo

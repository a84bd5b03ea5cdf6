#include "server/model/runners.h"

#include "server/model/fallback/fallback_runner.h"
#include "server/model/gradients/gradient_runner.h"
#include "server/model/graph/graph_runner.h"
#include "server/model/stack/stack_runner.h"

namespace rondo {

namespace {

std::unique_ptr<ModelRunner> RunnerOfComputation(Backend& backend, const Model& model) {
  if (model.is_stack()) return MakeStackRunner(backend, model);
  if (std::holds_alternative<GraphSource>(model.computation))
    return MakeGraphRunner(backend, model);
  return MakeFallbackRunner(backend, model, std::get<Fallback>(model.computation));
}

}  // namespace

std::unique_ptr<ModelRunner> MakeRunner(Backend& backend, const Model& model) {
  std::unique_ptr<ModelRunner> runner = RunnerOfComputation(backend, model);
  if (!model.differentiable || model.precision == DType::kI8) return runner;
  return WithGradients(backend, model, std::move(runner));
}

bool CanRowFail(const Model& model, ModelRunner& runner, const Call& call) {
  if (model.is_stack()) return false;
  Call ready = call;
  return !runner.Ready(ready).value_or(false) || !IsCompiledWithoutFaults(ready);
}

}  // namespace rondo

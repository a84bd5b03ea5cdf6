#include "server/model/runners.h"

#include "server/model/fallback/fallback_runner.h"
#include "server/model/graph/graph_runner.h"
#include "server/model/stack/stack_runner.h"

namespace rondo {

std::unique_ptr<ModelRunner> MakeRunner(Backend& backend, const Model& model) {
  if (model.is_stack()) return MakeStackRunner(backend, model);
  if (std::holds_alternative<GraphSource>(model.computation))
    return MakeGraphRunner(backend, model);
  return MakeFallbackRunner(backend, model, std::get<Fallback>(model.computation));
}

}  // namespace rondo

// Compiles and runs the passes of a graph, with weights that its owner holds.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/tasks/run.h"
#include "server/model/gradients/pass_graph.h"
#include "server/model/runner.h"

namespace rondo {

// The preparation of each call whose pass has that shape.
struct CompiledPass : Preparation {
  PassShape shape;
  std::shared_ptr<const engine::CompiledTasks> tasks;
  // As PassGraph's.
  std::vector<graph::Port> inputs, outputs;
  size_t first_part = 0;
  std::vector<bool> reached;
  int64_t work = 1;
};

// That the gradients which a pass is given fit those outputs.
Status CheckSeeds(const Model& model, const GraphPass& pass, const CompiledPass& compiled);

// One call's way forward and back.
struct PassRun : KeptPass {
  PassRun(std::shared_ptr<const CompiledPass> own,
          std::shared_ptr<const engine::LoadedTasks> loaded)
      : compiled(std::move(own)), tasks(std::move(loaded)) {}

  // Where the gradient at a seeded output goes.
  engine::DeviceTensor& seed(size_t output);
  // In the weights' layout. Those past its end are zero.
  const engine::DeviceTensor& weight_gradients() const {
    return tasks.output(compiled->outputs.size() - 1);
  }

  std::shared_ptr<const CompiledPass> compiled;
  engine::TaskRun tasks;
};

// Its threads are a runner's. The back end and the model outlive it.
class GraphPasses {
 public:
  GraphPasses(Backend& backend, const Model& model, DType precision, FlatLayout layout)
      : backend_(backend), model_(model), precision_(precision), layout_(std::move(layout)) {}

  const FlatLayout& layout() const { return layout_; }

  // As a runner's.
  Result<bool> Ready(Call& call);
  Status Prepare(Call& call);

  // The rest are operations of the back end, which may be left out once it has failed.

  Resumable Forward(const Call& call, Matrix weights, std::unique_ptr<PassRun>& run);
  // With the seeds that the call has. Its owner has set any others.
  Resumable Backward(const Call& call, PassRun& run);
  // Gives the reply what the call names, or the fault.
  Resumable Answer(const Call& call, const PassRun& run, Reply& reply);

 private:
  std::shared_ptr<CompiledPass> Find(const PassShape& shape);
  Result<std::shared_ptr<CompiledPass>> Compile(const PassShape& shape, bool sizes_vary) const;
  Status Attach(std::shared_ptr<CompiledPass> compiled, Call& call) const;
  Resumable Load(std::shared_ptr<const CompiledPass> compiled,
                 std::shared_ptr<engine::LoadedTasks>& loaded);

  Backend& backend_;
  const Model& model_;
  const DType precision_;
  const FlatLayout layout_;

  std::mutex mutex_;                                 // Guards the one below.
  std::list<std::shared_ptr<CompiledPass>> recent_;  // The latest first.

  engine::LayerCache layers_;
  std::list<std::pair<std::weak_ptr<const CompiledPass>, std::shared_ptr<engine::LoadedTasks>>>
      loaded_;
};

}  // namespace rondo

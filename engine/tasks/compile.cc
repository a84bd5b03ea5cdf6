#include "engine/tasks/compile.h"

#include <ranges>
#include <utility>

#include "engine/back_ends.h"
#include "graph/gradients/lower.h"
#include "graph/passes.h"

namespace rondo::engine {
namespace {

constexpr int64_t kMostSimplified = 1 << 22;
// On a GPU, a block takes smaller products among the steps around them.
constexpr graph::LoweringOptions kOnHost{1 << 12}, kOnGpu{1 << 17, /*splits_sums=*/true};

graph::Graph Lowered(const graph::Graph& graph, const graph::LoweringOptions& options) {
  return SimplifyLayouts(Rewritten(graph, std::bind_back(graph::LoweringRule, options)),
                         kMostSimplified);
}

Result<std::vector<CompiledTasks::Code>> CodeOf(const graph::Tasks& tasks, const Backend& backend,
                                                const CompileOptions& options,
                                                CompiledTasks& compiled) {
  std::vector<CompiledTasks::Code> all(tasks.tasks.size());
  for (auto [code, task] : std::views::zip(all, tasks.tasks)) {
    if (const auto* graph = std::get_if<graph::Graph>(&task.work)) {
      RONDO_ASSIGN(code.program, CompileProgram(*graph, backend, options, compiled.faults));
      compiled.bytes += code.program->needs().weight_bytes;
    } else if (const auto* loop = std::get_if<graph::Tasks::Repeated>(&task.work)) {
      RONDO_ASSIGN(code.body, CodeOf(*loop->body, backend, options, compiled));
    }
  }
  return all;
}

}  // namespace

Result<std::shared_ptr<const CompiledTasks>> CompileTasks(const graph::Graph& graph,
                                                          size_t first_outputs,
                                                          const Backend& backend,
                                                          const CompileOptions& options) {
  RONDO_ASSIGN(const graph::Graph lowered, graph::Catching([&] {
                 return Lowered(LiftLoops(graph, LiftedElements(backend)),
                                IsOnHost(backend) ? kOnHost : kOnGpu);
               }));
  auto compiled = std::make_shared<CompiledTasks>(CutIntoTasks(lowered, first_outputs));
  compiled->precision = options.precision;
  RONDO_ASSIGN(compiled->code,
               CodeOf(compiled->tasks, backend, {.sizes_vary = options.sizes_vary, .one_row = true},
                      *compiled));
  return compiled;
}

}  // namespace rondo::engine

#include "engine/back_ends.h"

#include <algorithm>

#include "engine/cpu/compile.h"
#include "engine/cuda/compile.h"

namespace rondo::engine {

bool IsOnHost(const Backend& backend) {
  return dynamic_cast<const rondo::cpu::Backend*>(&backend) != nullptr;
}

int64_t LiftedElements(const Backend& backend) {
  return std::min<int64_t>(IsOnHost(backend) ? 1 << 16 : 1 << 22, backend.pool().limit() / 4096);
}

Result<std::unique_ptr<const ProgramCode>> CompileProgram(const graph::Graph& graph,
                                                          const Backend& backend,
                                                          const CompileOptions& options,
                                                          std::vector<Error>& faults) {
  const auto* processor = dynamic_cast<const rondo::cpu::Backend*>(&backend);
  return processor ? cpu::Compile(graph, *processor, options.one_row, faults)
                   : cuda::Compile(graph, backend, options, faults);
}

}  // namespace rondo::engine

// The GPU's compiler in the cpu variant.
#include "engine/cuda/compile.h"

namespace rondo::engine::cuda {

Result<std::unique_ptr<const ProgramCode>> Compile(const graph::Graph& /*graph*/,
                                                   const Backend& backend,
                                                   const CompileOptions& /*options*/,
                                                   std::vector<Error>& /*faults*/) {
  return Fail(Code::kUnimplemented, "{} runs no graphs", backend.traits().name);
}

}  // namespace rondo::engine::cuda

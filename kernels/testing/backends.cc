#include "kernels/testing/backends.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <ranges>
#include <vector>

#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/planner.h"
#include "kernels/reference/backend.h"

namespace rondo::testing {
namespace {

using Opened = Result<std::unique_ptr<Backend>>;

Opened OpenBackend(std::string_view name) {
  if (name == "reference") return std::make_unique<reference::Backend>();
  for (const cpu::InstructionSet& set : cpu::InstructionSets()) {
    if (name != "cpu" && name != "cpu_" + set.name) continue;
    return std::make_unique<cpu::Backend>(
        cpu::Backend::Options{.threads = 2, .instruction_set = &set});
  }
  cuda::Options options;
  if (name == "cudnn") options.kernels = cuda::Kernels::kCudnn;
  if (name == "cuda_portable") options.kernels = cuda::Kernels::kPortable;
  if (name == "cuda_stepwise") options.max_multiprocessors = 0;
  if (name == "cuda_tiled") {
    options.choose_plan = [](Pass /*pass*/, std::span<const cuda::Plan> plans) -> size_t {
      const auto tiled = std::ranges::find(plans, "tiled", &cuda::Plan::kernel);
      return tiled == plans.end() ? 0 : tiled->rank;
    };
  }
  return cuda::Open(options);
}

}  // namespace

std::span<const std::string> LesserCpuBackends() {
  static const auto names =
      cpu::InstructionSets().subspan(1) |
      std::views::transform([](const cpu::InstructionSet& set) { return "cpu_" + set.name; }) |
      std::ranges::to<std::vector>();
  return names;
}

void BackendTest::Open(std::string_view name) {
  static auto& opened = *new std::map<std::string_view, Opened>();
  if (!opened.contains(name)) opened.emplace(name, OpenBackend(name));
  const Opened& backend = opened.at(name);
  if (backend) {
    backend_ = backend->get();
  } else if (std::getenv("RONDO_REQUIRE_GPU") != nullptr) {
    FAIL() << backend.error().message;
  } else {
    GTEST_SKIP() << backend.error().message;
  }
}

}  // namespace rondo::testing

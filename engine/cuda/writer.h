// Writes one generated kernel as CUDA C++.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/format.h"
#include "engine/cuda/constants.h"
#include "engine/cuda/partition.h"

namespace rondo::engine::cuda {

// A kernel's only parameter is this, then a PortMemory for each of its ports, and then its numbers.
struct KernelHeader {
  float* scratch = nullptr;
  const float* constants = nullptr;
  int32_t* faults = nullptr;
  std::array<int32_t, Plan::kMostLoopDepth> passes{};
  int32_t rows = 0, steps = 0;  // Of the launch.
};

struct KernelSource {
  std::string text;  // With "$" for its name.
  std::vector<int32_t> ports, numbers;
};

// Each step spreads its items over the threads of a row: a thread takes item `first`, and then
// every `stride`th.
class Writer {
 public:
  // With `sizes_vary`, sizes and offsets are numbers in the parameter, and not in the text.
  Writer(const Plan& plan, const Arena& global, const Generated& kernel, Constants& constants,
         bool sizes_vary)
      : plan_(plan),
        global_(global),
        kernel_(kernel),
        constants_(constants),
        sizes_vary_(sizes_vary) {}

  // `depth` counts the loops around the kernel.
  KernelSource Write(size_t depth) &&;

 private:
  template <typename... Args>
  void Line(std::format_string<const Args&...> format, const Args&... args) {
    text_ += Format(format, args...) + "\n";
  }

  // These give expressions.
  std::string Number(int64_t value);
  std::string Offset(const graph::Layout& layout, const std::string& index);
  std::string Pointer(const Access& access);
  std::string ConstantAt(int64_t word) {
    return Format("(arguments.constants + {})", Number(word));
  }
  static std::string Literal(graph::Type type, graph::Scalar value);
  static std::string Activated(const graph::Product& product, const std::string& sum);
  // An instruction's value for `item`, or for a store its place. Values are named `v0` and so on.
  std::string Expression(const Instruction& instruction);
  static std::string NameOf(graph::Type type) {
    return type == graph::Type::kFloat ? "float" : "i64";
  }
  std::string TypeOf(const Access& access) const {
    return NameOf(plan_.storages[access.storage].type);
  }
  std::string CountOf(const LoopStep& loop) {
    return loop.over_steps ? "arguments.steps" : Number(loop.count);
  }

  int64_t threads_per_row() const { return kernel_.threads * kernel_.blocks_per_row; }
  bool InSharedMemory(const Access& access) const {
    return kernel_.shared.offsets.contains(access.storage);
  }
  // Opens a loop over `item`, which the step closes.
  void ForItems(int64_t count);

  void WriteSteps(std::span<const Step> steps, size_t depth);
  void WriteScan(const LoopStep& loop, size_t depth);
  void Write(const MapStep& map);
  void WriteCopy(const MapStep& map);
  void Write(const ReduceStep& step);
  void Write(const ProductStep& step);
  void WriteByThreads(const ProductStep& step);
  void WriteByWarps(const ProductStep& step);

  const Plan& plan_;
  const Arena& global_;
  const Generated& kernel_;
  Constants& constants_;
  bool sizes_vary_;
  std::string text_;
  std::string* before_loop_ = nullptr;  // Within a loop, what runs once before it.
  // The registers that hold weights: in the loops that are open, and at most.
  int64_t in_registers_ = 0, held_weights_ = 0;
  KernelSource source_;
};

}  // namespace rondo::engine::cuda

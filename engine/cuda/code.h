// A graph compiled for a GPU, as plain data. Making it needs no GPU.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/cuda/constants.h"
#include "engine/executable.h"
#include "engine/program.h"

namespace rondo::engine::cuda {

// Where an access begins, in each row.
struct Address {
  Storage::Kind kind = Storage::Kind::kScratch;
  int32_t port = 0;
  int64_t offset = 0;  // In words, from the port's row, the row's scratch memory or the constants.
  std::vector<int64_t> per_pass;
};

struct GeneratedLaunch {
  size_t function = 0;
  int64_t blocks_per_row = 1, threads = 0, shared_bytes = 0;
  std::vector<int32_t> ports, numbers;
};

// Its tables are words of the constants.
struct ProductLaunch {
  struct Operand {
    Address address;
    std::optional<int64_t> groups, places, terms;
    int32_t depth = 0;
    bool in_fours = false;  // If its address and the stride of its rows allow that.
  };

  std::vector<Operand> operands;
  int64_t weights = 0, bias = 0;
  std::optional<int64_t> split_weights;  // As SplitLayout.
  Address out;
  int32_t groups = 1, places = 1, outputs = 1, weight_stride = 0;
  graph::Op activation = graph::Op::kCopy;
  float parameter = 0;
};

struct KernelLaunch;

struct RepeatedLaunches {
  std::optional<int32_t> count;  // Or else the launch's steps.
  std::vector<KernelLaunch> body;
};

struct KernelLaunch {
  std::variant<GeneratedLaunch, ProductLaunch, RepeatedLaunches> work;
  KernelReport report;
};

struct GpuCode {
  static std::string FunctionName(size_t function) { return "kernel" + std::to_string(function); }

  std::vector<KernelLaunch> launches;
  double launch_count = 0;  // With each pass of their loops.
  std::string source;       // Empty where no kernel is generated.
  size_t functions = 0;
  Constants constants;
  int64_t scratch_words = 0;  // Of one row.
  DType precision = DType::kF32;
};

// It adds the plan's faults. Code for Hopper may use that GPU's own products.
Result<GpuCode> MakeGpuCode(const graph::Graph& graph, const CompileOptions& options, bool hopper,
                            std::vector<Error>& faults);

}  // namespace rondo::engine::cuda

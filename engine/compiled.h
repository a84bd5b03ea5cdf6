// A graph's schedules, with the code of their stages.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/executable.h"
#include "engine/program.h"
#include "graph/schedule.h"

namespace rondo::engine {

struct CompiledStage {
  struct Scan {
    std::unique_ptr<const ProgramCode> code;
  };
  using Work = std::variant<std::unique_ptr<const ProgramCode>, graph::Schedule::Layer,
                            graph::Schedule::Delay, Scan>;

  Work work;
  std::vector<int32_t> reads, writes;
};

struct CompiledSchedule {
  std::vector<graph::Schedule::Tensor> tensors;
  std::vector<CompiledStage> stages;
  std::optional<CompiledStage> opening, closing;
  int64_t window_tokens = 1;  // The most that run between two pauses.
};

struct Compiled {
  std::vector<graph::Port> state_ports;
  // The tensors of each state, and of the ports that belong to none.
  std::vector<int32_t> states, next_states, inputs, outputs;
  CompiledSchedule step;
  std::optional<CompiledSchedule> steps;
  std::vector<Error> faults;
  DType precision = DType::kF32;
  bool on_host = false;  // Whether the back end's memory is the host's.
  int64_t bytes = 0;
  std::string listing;
};

}  // namespace rondo::engine

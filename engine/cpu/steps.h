// Runs routines on vectors. It is compiled once for each instruction set.
#pragma once

#include <cstdint>
#include <span>

#include "engine/cpu/routine.h"
#include "engine/program.h"

namespace rondo::engine::cpu {

// Some consecutive rows of a launch, for one thread.
struct Task {
  const Routines& routines;
  const Launch& launch;
  int64_t first = 0, count = 0;
  float* registers = nullptr;
  const void** values = nullptr;  // One for each operation of a map.
  float* scratch = nullptr;       // For a tile's rows, where any tile runs.
  double* seconds = nullptr;      // Where given, each step's time is added there.
};

struct StepKernels {
  int64_t width = 0;  // The rows of a tile.
  // One row, and up to a tile's.
  void (*run_row)(const Task& task) = nullptr;
  void (*run_tile)(const Task& task) = nullptr;
};

// The best that this processor has with tiles of that many rows, or of fewer.
StepKernels StepKernelsFor(int64_t width);

}  // namespace rondo::engine::cpu

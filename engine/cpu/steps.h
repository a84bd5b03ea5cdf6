// Runs routines on vectors. It is compiled once for each instruction set.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "engine/cpu/routine.h"
#include "engine/program.h"
#include "kernels/turn.h"

namespace rondo::engine::cpu {

using Passes = std::array<int64_t, Plan::kMostLoopDepth>;

// How far a task has come. It is as new once the task is done.
struct Cursor {
  std::array<size_t, Plan::kMostLoopDepth + 1> routines{};  // At each depth of loops.
  Passes passes{};
  int64_t unit = 0;
  int64_t cost = 0;  // Since the last look at the clock.
};

// Some consecutive rows of a launch, for one thread.
struct Task {
  const Routines& routines;
  const Launch& launch;
  int64_t first = 0, count = 0;
  float* registers = nullptr;
  const void** values = nullptr;  // One for each operation of a map.
  float* scratch = nullptr;       // For a tile's rows, where any tile runs.
  double* seconds = nullptr;      // Where given, each step's time is added there.
  Turn::Clock::time_point turn_end;
};

struct StepKernels {
  int64_t width = 0;  // The rows of a tile.
  // One row, and up to a tile's. They return false where they have stopped at the turn's end, and
  // go on from there when called again.
  bool (*run_row)(const Task& task, Cursor& cursor) = nullptr;
  bool (*run_tile)(const Task& task, Cursor& cursor) = nullptr;
};

// The best that this processor has with tiles of that many rows, or of fewer.
StepKernels StepKernelsFor(int64_t width);

}  // namespace rondo::engine::cpu

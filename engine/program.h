// What each back end makes of a graph that has no recurrence.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/resumable.h"

namespace rondo::engine {

// Where a port's rows are in the back end's memory. No output overlaps an input.
struct PortMemory {
  void* data = nullptr;
  int64_t stride = 0;             // In 4-byte words.
  const int32_t* rows = nullptr;  // Where given, row i is the one at rows[i].
};

struct KernelReport {
  std::string text;
  int64_t bytes = 0;  // That it reads and writes for one row, and its weights.
  double seconds = 0;
};

struct Launch {
  int64_t rows = 0;
  std::span<const PortMemory> ports;  // The inputs, and then the outputs.
  int32_t* faults = nullptr;  // A fault writes its number to its row's. Null for a plan with none.
  bool recurs = false;        // Whether the very same launch is likely to come again.
  std::vector<KernelReport>* reports = nullptr;  // Where given, each kernel is timed and added.
  // For a graph with states, which are its first inputs and all its outputs. It runs so many steps,
  // and with each the other inputs and the outputs move on by `rows` rows.
  int64_t steps = 1;
};

// It belongs to its back end's thread. Its code and the back end outlive it.
class Program {
 public:
  virtual ~Program() = default;

  // An operation of the back end, which pauses once its turn is over. Other runs may go on in a
  // pause, and the launch's ports may move.
  virtual Resumable Run(const Launch& launch) = 0;
};

// A program before it is on a device. Immutable.
class ProgramCode {
 public:
  struct Needs {
    int64_t weight_bytes = 0;
    int64_t row_bytes = 0;    // Of scratch memory, for each row of a launch.
    int64_t fixed_bytes = 0;  // And for a launch of any size.
    int64_t least_rows = 1;   // With fewer rows a launch wastes time.
  };

  virtual ~ProgramCode() = default;

  virtual Needs needs() const = 0;
  // An operation of the back end that it was compiled for.
  virtual std::unique_ptr<Program> Load(Backend& backend) const = 0;
};

}  // namespace rondo::engine

// A graph on a device: compiled once for its sizes, and then run on any number of sequences.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "engine/state_table.h"
#include "graph/graph.h"
#include "kernels/backend.h"
#include "kernels/resumable.h"

namespace rondo::engine {

struct CompileOptions {
  DType precision = DType::kF32;  // Of the products.
  // Whether the same model is likely to be compiled for many other sizes. Its generated kernels
  // then take their sizes as arguments, and so are compiled once.
  bool sizes_vary = false;
  bool one_row = false;  // Whether every launch has just one.
};

// All that can be worked out for a back end without touching it. Immutable.
struct Compiled;

// Any thread may call it, and it can take seconds. It fails with kUnimplemented where that back end
// runs no graphs, and with kResourceExhausted where one sequence would not fit its memory.
Result<std::shared_ptr<const Compiled>> Compile(const graph::Graph& graph, const Backend& backend,
                                                const CompileOptions& options);

// Of its weights, constants and tables, roughly.
int64_t BytesOf(const Compiled& compiled);

// Where one sequence's values of a port lie in host memory: each step's together, in any type of
// number. They need not be aligned.
template <typename Byte>
struct Steps {
  Byte* data = nullptr;  // For an output, null where it is not wanted.
  DType type = DType::kF32;
  int64_t stride = 0;  // Bytes from one step to the next.
};

// One sequence's part of a batch. A step is one call of the graph.
struct Row {
  int64_t steps = 0;
  // For the graph's inputs and outputs that belong to no state, in their order.
  std::span<const Steps<const char>> inputs;
  std::span<const Steps<char>> outputs;
  StateTable::Access state;
  // Set where this row alone has failed, as on a token id out of range. Its slot is then as it was,
  // and its outputs mean nothing.
  Status status;
};

// It belongs to its back end's thread, and the back end outlives it. It fails as operations of the
// back end do.
class Executable {
 public:
  // Comes first: puts the weights and the kernels on the back end.
  virtual Resumable Load() = 0;
  virtual ~Executable() = default;

  // Runs every step of those rows, with a pause after each window of work. Other runs may take
  // their turn there. The slots change last, and only where the back end has not failed. `states`
  // is for the graph's states, in their order.
  virtual Resumable Run(std::span<Row> rows, StateTable& states) = 0;

  // The seconds that the device takes for `calls` runs of those rows, whose inputs and states are
  // on it already. It does not pause, and changes no slot.
  virtual double Time(std::span<Row> rows, StateTable& states, int64_t calls) = 0;

  // Appends its graph, and then a line for each kernel with its memory, and its time for so many
  // streams. It pauses as Run does.
  virtual Resumable Explain(int64_t streams, std::string& text) = 0;
};

std::unique_ptr<Executable> MakeExecutable(Backend& backend,
                                           std::shared_ptr<const Compiled> compiled);

}  // namespace rondo::engine

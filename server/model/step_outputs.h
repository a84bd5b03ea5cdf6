// Where the outputs of a graph's steps go in a call's reply.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/model/call.h"

namespace rondo {

// An output of the step at position 0, and the bytes from one position to the next.
struct OutputPlace {
  char* data = nullptr;  // Null where the call does not want it.
  DType type = DType::kF32;
  int64_t stride = 0;
};

// In these, `outputs` have the shapes of one step.

// That the call's reply fits a message. Gives its bytes beyond those that the call foresees.
Result<int64_t> CheckOutputsFit(const Call& call, std::span<const Port> outputs);

// Gives the reply its tensors, as zeros, and gives the place of each output.
std::vector<OutputPlace> MakeOutputs(const Call& call, std::span<const Port> outputs, Reply& reply);

// Notes a row's error, and clears what it has written.
void FailRow(const Call& call, int64_t row, Error error, Reply& reply);

}  // namespace rondo

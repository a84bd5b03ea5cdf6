// Cuts and joins a sequence's values into the frames that its model takes, one to a step.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "server/model/call.h"
#include "server/model/remainder.h"
#include "server/runtime/streams/message.h"

namespace rondo {

// In these, the model has a frame, and is no pipeline.

// How many values each row of a checked message's chunks has.
Result<int64_t> RowWidth(const Model& model, const StreamMessage& message);

struct Frames {
  Tensor values;  // In f32: the frames, and then a step's shape as the message has it.
  std::vector<int64_t> counts;  // For each chunk.
};

// Each chunk goes on from its remainder, and leaves the next one there. RowWidth has passed.
Result<Frames> CutChunks(const Model& model, const StreamMessage& message,
                         std::span<Remainder> remainders, const CallLimits& limits);

// As Call::CheckNamed for a request in a sequence, which is one chunk. The call has a step for each
// frame, so its outputs begin with those.
Result<Call> CheckFramedRequest(const Model& model, NamedViews inputs,
                                std::vector<std::string> wanted, Call::Place place,
                                Remainder& remainder, const CallLimits& limits);

}  // namespace rondo

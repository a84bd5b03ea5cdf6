// A stream's tensors by name. On the wire, those of several steps or sequences are joined along the
// model's own first axis. A Call has them along an axis of their own.
#pragma once

#include <cstdint>
#include <string>

#include "server/model/call.h"

namespace rondo {

// In these, each tensor's first size is a multiple of the count.

// As Call::CheckChunks, for so many steps in all.
Result<Call> CheckJoinedChunks(const Model& model, const NamedViews& inputs, int64_t steps,
                               int64_t chunks, const CallLimits& limits);

// As FirstStates.
Result<std::string> JoinedFirstStates(const Model& model, const NamedViews& inputs,
                                      int64_t sequences, const CallLimits& limits);

// Gives outputs that begin with their steps the shapes that they have on the wire.
void JoinOutputs(const Model& model, NamedTensors& outputs);

}  // namespace rondo

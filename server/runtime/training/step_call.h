// Checks a trainer's request against its model.
#pragma once

#include <cstdint>
#include <optional>

#include "server/model/call.h"
#include "server/model/training/loss.h"

namespace rondo {

struct StepRequest {
  int64_t step = 0;
  Request request;  // The inputs, and the targets or else the gradients at the outputs.
  bool carry_state = false;
  std::optional<LossSettings> loss;
  std::optional<double> learning_rate;
  uint32_t checksum = 0;  // Of all but the number. It tells a retry from another step.
};

// The call of a step, whose reply is what the next may carry, or that of a forward pass alone.
// `carried` is the last step's reply, and outlives the call.
Result<Call> CheckStepCall(const Model& model, const StepRequest& step, Pass pass,
                           const NamedTensors& carried, const CallLimits& limits);

}  // namespace rondo

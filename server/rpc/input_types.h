// Lets a caller of Infer send numbers in whichever type it has them.
#pragma once

#include "server/model/call.h"

namespace rondo {

// Converts each input whose type is of its port's kind, floats or not, to the port's type. `room`
// keeps what it makes. It fails where an integer would change.
Status ConvertToPortTypes(const Model& model, const CallLimits& limits, NamedViews& inputs,
                          NamedTensors& room);

}  // namespace rondo

// Moves values between the types that callers use and those that back ends hold.
#pragma once

#include <cstdint>

#include "base/dtype.h"
#include "graph/scalar.h"

namespace rondo::graph {

// Neither side needs to be aligned. `held` is the Type on the back end's side. Integers that
// `type` cannot hold wrap around.
void ReadPort(const void* from, DType type, void* to, Type held, int64_t count);
void WritePort(const void* from, Type held, void* to, DType type, int64_t count);

}  // namespace rondo::graph

// What gRPC alone costs: a server that computes nothing.
#pragma once

#include "bench/serve/loads.h"

namespace rondo::bench {

// Answers Forward and Stream with replies as large as Rondo's for that model, snapshots included,
// until it is killed. It keeps no state.
void ServeEchoes(const Workload& workload);

}  // namespace rondo::bench

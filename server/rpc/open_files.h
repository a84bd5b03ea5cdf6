// Shares out the files that the process may have open, so that connections never take them all.
#pragma once

#include <cstdint>

namespace rondo {

// Raises the soft limit to the hard one.
void RaiseFileLimit();

// On the gRPC port, and on the probes'. The rest is for models, metrics and child processes.
int64_t MostConnections();
int MostProbeConnections();
// Each region of shared memory is an open file too.
int64_t MostRegions();
// Each link is two, and one more for a moment.
int64_t MostLinks();

}  // namespace rondo

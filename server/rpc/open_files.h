// Shares out the files that the process may have open, so that connections never take them all.
#pragma once

#include <chrono>
#include <cstdint>
#include <stop_token>

namespace rondo {

// Raises the soft limit to the hard one.
void RaiseFileLimit();

// Those of gRPC and HTTP together. Any thread may call it.
class OpenConnections {
 public:
  // Its listener accepts no other meanwhile, so they wait in the kernel's backlog. It returns false
  // where it was stopped first.
  static bool AddOnceThereIsRoom(const std::stop_token& stop = {});
  static void Remove();
  static void AwaitNone(std::chrono::system_clock::time_point deadline);
};

// The rest is for models, metrics, child processes and these.
int MostProbeConnections();
// Each region of shared memory is an open file too.
int64_t MostRegions();
// Each link is two, and one more for a moment.
int64_t MostLinks();

}  // namespace rondo

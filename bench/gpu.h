// Times Rondo against cuDNN on the first GPU.
#pragma once

#include <span>
#include <vector>

#include "base/result.h"
#include "bench/report.h"

namespace rondo::bench {

struct Settings {
  int repeats = 21;
  bool portable = false;
  bool peer_states = false;
  int plans = 0;  // Times this many of the planner's best plans for each shape, and no peer.
};

// Prints each row as it is found. Fails where one of Rondo's results misses the bounds.
Result<std::vector<Row>> MeasureOnGpu(std::span<const Shape> shapes, const Settings& settings);

}  // namespace rondo::bench

// Random graphs for tests, with every kind of node and many changes of layout between them.
#pragma once

#include <cstdint>

#include "graph/graph.h"

namespace rondo::testing {

// Its first input is floats, and its second integers, which are a fault from `kRandomIds` on. Its
// values stay near 1, and no output changes abruptly with a rounding error.
graph::Graph RandomGraph(uint32_t seed);

inline constexpr int64_t kRandomIds = 5;

}  // namespace rondo::testing

// Random graphs for tests, with every kind of node and many changes of layout between them.
#pragma once

#include <cstdint>

#include "graph/graph.h"

namespace rondo::testing {

// Its first input is floats, and its second integers, which are a fault from `kRandomIds` on. Its
// values stay near 1, and no output changes abruptly with a rounding error.
// A `trained` one takes most of its weights from a third input.
graph::Graph RandomGraph(uint32_t seed, bool trained = false);

inline constexpr int64_t kRandomIds = 5;

}  // namespace rondo::testing

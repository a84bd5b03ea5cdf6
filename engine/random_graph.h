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

// How many graphs a test tries: RONDO_RANDOM_GRAPHS, or else the usual count.
uint32_t CountOfGraphs(uint32_t usual);

// A step of some layers whose states only scans and delays carry, as in minGRU, S5 and Mamba.
graph::Graph RandomScans(uint32_t seed);
// The same as one call of so many steps, with the first states as inputs.
graph::Graph RandomScansInLoop(uint32_t seed, int64_t passes);

}  // namespace rondo::testing

// Prepares a differentiated graph for a back end.
#pragma once

#include <cstdint>

#include "graph/builder.h"

namespace rondo::graph {

struct LoweringOptions {
  // The multiply-adds from which a dot product becomes a matrix product.
  int64_t least_product = 1 << 12;
  // Whether a long sum across memory is taken in two stages, so that many threads read it in order.
  bool splits_sums = false;
};

// For Builder::Call: makes matrix products of large dot products, and removes what only detaches.
Builder::Rule LoweringRule(Builder& builder, const LoweringOptions& options);

}  // namespace rondo::graph

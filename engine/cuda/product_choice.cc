#include "engine/cuda/product_choice.h"

#include <algorithm>
#include <iterator>

#include "engine/cuda/partition.h"

namespace rondo::engine::cuda {
namespace {

constexpr size_t kTiles = std::size(kProductTiles);

}  // namespace

ProductKernels::ProductKernels(DType precision, bool hopper, int multiprocessors)
    : multiprocessors_(multiprocessors) {
  kernels_.reserve(kTiles + std::size(kHopperColumns));
  for (int tile = 0; tile < int{kTiles}; ++tile)
    kernels_.push_back(ProductKernelFor(tile, precision));
  if (!hopper) return;
  for (const int columns : kHopperColumns) kernels_.push_back(HopperProductFor(columns));
}

// The times are fitted to an H200 in f32.
ProductChoice ProductKernels::Choice(size_t index, const ProductArguments& product) const {
  const bool hopper = index >= kTiles;
  const ProductTile tile =
      hopper ? ProductTile{kHopperRows, kHopperColumns[index - kTiles]} : kProductTiles[index];
  const int64_t blocks = DivideUp(int64_t{product.rows} * product.places, tile.rows) *
                         DivideUp(product.outputs, tile.columns);
  const auto turns = static_cast<double>(DivideUp(blocks * product.groups, multiprocessors_));
  const double depth = product.weight_stride;
  if (hopper) {
    return {kernels_[index], dim3(std::min<int64_t>(blocks * product.groups, multiprocessors_)),
            true, turns * (1 + depth * (0.0175 + 0.00018 * tile.columns))};
  }
  const double area = tile.rows * tile.columns;
  const double per_term = 4e-6 * area + 5e-5 * (tile.rows + tile.columns);
  return {kernels_[index], dim3(blocks, product.groups), false,
          turns * (0.55 + 1e-4 * area + per_term * depth)};
}

ProductChoice ProductKernels::Best(const ProductArguments& product, bool has_split_weights) const {
  ProductChoice best = Choice(0, product);
  for (size_t index = 1; index < (has_split_weights ? kernels_.size() : kTiles); ++index) {
    const ProductChoice other = Choice(index, product);
    if (other.microseconds < best.microseconds) best = other;
  }
  return best;
}

}  // namespace rondo::engine::cuda

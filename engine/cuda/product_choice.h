// Which kernel and tile a product runs fastest with.
#pragma once

#include <vector>

#include "engine/cuda/hopper_product.h"
#include "engine/cuda/product.h"

namespace rondo::engine::cuda {

struct ProductChoice {
  ProductKernel kernel;
  dim3 grid;
  bool takes_split_weights = false;
  double microseconds = 0;  // An estimate, without the launch.
};

// The kernels of one precision on one GPU.
class ProductKernels {
 public:
  ProductKernels(DType precision, bool hopper, int multiprocessors);

  const std::vector<ProductKernel>& all() const { return kernels_; }
  // One of them for that product.
  ProductChoice Choice(size_t index, const ProductArguments& product) const;
  ProductChoice Best(const ProductArguments& product, bool has_split_weights) const;

 private:
  std::vector<ProductKernel> kernels_;  // For each of kProductTiles, and then of kHopperColumns.
  int multiprocessors_;
};

}  // namespace rondo::engine::cuda

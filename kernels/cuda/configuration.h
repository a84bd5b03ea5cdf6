// How a kernel is launched.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "kernels/cuda/check.h"

namespace rondo::cuda {

// It points into itself.
class Configuration {
 public:
  struct Shape {
    dim3 grid;
    int threads;
    int64_t shared_bytes = 0;
    int cluster_blocks = 1;
    // All blocks start together, however busy the GPU is, or the launch fails. It cannot hang.
    bool cooperative = false;
    // It may begin before the kernel before it has ended, and waits for that itself. Needs Hopper.
    bool early = false;
  };

  Configuration(const Shape& shape, cudaStream_t stream)
      : config_{shape.grid, dim3(shape.threads), static_cast<size_t>(shape.shared_bytes), stream,
                attributes_.data()} {
    if (shape.cluster_blocks > 1) {
      Add(cudaLaunchAttributeClusterDimension).clusterDim = {
          static_cast<unsigned>(shape.cluster_blocks), 1, 1};
    }
    if (shape.cooperative) Add(cudaLaunchAttributeCooperative).cooperative = 1;
    if (shape.early) {
      Add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
  }
  Configuration(const Configuration&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

  // For a kernel with one parameter.
  Status Launch(const void* kernel, void* argument) const {
    return RONDO_CUDA(cudaLaunchKernelExC, &config_, kernel, &argument);
  }

 private:
  cudaLaunchAttributeValue& Add(cudaLaunchAttributeID id) {
    cudaLaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = id;
    return attribute.val;
  }

  std::array<cudaLaunchAttribute, 3> attributes_{};
  cudaLaunchConfig_t config_;
};

}  // namespace rondo::cuda

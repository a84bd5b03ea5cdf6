// A GPU's primary context, stream and memory, with every operation of a back end but its layers.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/check.h"
#include "kernels/cuda/split_product.h"

namespace rondo::cpu {
class Workers;
}  // namespace rondo::cpu

namespace rondo::cuda {

// Belongs to the thread that acquired its resources.
class Context : public Backend {
 public:
  struct Resources {
    int ordinal = 0;
    cudaDeviceProp properties{};
    Owned<cudaStream_t, cudaStreamDestroy> stream;
    Owned<cudaEvent_t, cudaEventDestroy> start, stop;
    std::array<Owned<cudaEvent_t, cudaEventDestroy>, 8> marks;  // They take turns.
    Blas blas;
    Owned<void*, cudaFreeHost> pinned;
    std::span<std::byte> arena;  // The last part of that.
  };

  // Makes the GPU the calling thread's current one.
  static Result<Resources> Acquire(int ordinal, int64_t arena_bytes);

  Context(Resources resources, int64_t memory_limit, bool hopper);
  ~Context() override;

  // Of pinned memory. Any thread may call this.
  HostArena& arena() { return arena_; }
  cudaStream_t stream() const { return resources_.stream.get(); }
  const cudaDeviceProp& properties() const { return resources_.properties; }
  // Whether kernels may use what only Hopper has.
  bool uses_hopper() const { return hopper_; }

  // The device's time for the operations that `work` issues, in microseconds. Finishes them.
  Result<double> Time(const std::function<void()>& work);

  bool broken() const override { return broken_; }

  using Backend::Copy;
  using Backend::Stage;
  using Backend::Upload;
  void Wait() override;
  int64_t Mark() override;
  bool Reached(int64_t mark) override;
  Staged Stage(DType type, Extent extent) override;
  void Upload(const void* from, const Matrix& to) override;
  void Download(const Matrix& from, void* to) override;
  void BeginDownload(const Matrix& from, void* to) override;
  void CopyOnHost(std::span<const HostCopy> copies) override;
  void Zero(const Matrix& matrix) override;
  void Copy(const Matrix& from, const Matrix& to, const CopyOptions& options) override;
  void Multiply(const Matrix& a, const Matrix& b, const Matrix& to,
                MultiplyOptions options) override;
  void SumRows(const Matrix& from, const Matrix& to) override;
  void Activate(Activation activation, const Matrix& values) override;
  void ActivateBackward(Activation activation, const Matrix& y, const Matrix& gradient) override;
  void SumGroups(const Matrix& from, const Groups& groups, const Matrix& to) override;
  void SumSquares(const Matrix& from, const Matrix& to) override;
  void Score(const Scoring& scoring) override;
  void Drop(const Dropout& dropout, const Matrix& values) override;
  void Descend(const Descent& descent) override;

  // Element i of `to` becomes element `sources[i] - 1` of `from`, which is f32, or zero where that
  // is -1. None has gaps.
  void Pick(const Matrix& from, const Matrix& sources, const Matrix& to);

 private:
  Resources resources_;
  HostArena arena_;
  std::unique_ptr<cpu::Workers> copiers_;
  SplitProduct split_;
  int64_t marks_ = 0;
  bool hopper_;
  bool broken_ = false;
  int64_t half_ = 0, staged_ = 0;  // The half of the pinned memory in use, and its bytes so far.
};

}  // namespace rondo::cuda

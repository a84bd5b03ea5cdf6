// A device's memory, and the operations that run on it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/result.h"
#include "kernels/fused_step.h"
#include "kernels/layer.h"
#include "kernels/learning.h"
#include "kernels/matrix.h"
#include "kernels/pool.h"
#include "kernels/spec.h"

namespace rondo {

// A matrix that owns its memory.
struct Buffer : Matrix {
  Pool::Block block;
};

// Host memory for tensors on their way to or from a device. A thread holds 8 MiB at most, and lets
// go of it before other work takes its turn. Operations that have been issued still find it then.
struct Staged : Matrix {
  static constexpr int64_t kMostInPlace = 2 << 20;  // Any operation takes one of so many bytes.

  std::vector<std::byte> own;  // Where the back end has no memory for that.
};

struct HostCopy {
  const void* from = nullptr;
  void* to = nullptr;
  int64_t bytes = 0;
};

// One thread uses a back end, and it outlives its buffers and layers.
//
// Operations run in order, perhaps after their call has returned. They report nothing themselves:
// after a failure they do nothing, until Finish returns that failure. Empty matrices are allowed.
class Backend {
 public:
  struct Traits {
    std::string name;         // "cpu", "cuda:0".
    std::string description;  // Of the hardware.
    // Whether activations between layers are kept in a model's precision, and not in f32.
    bool narrow_activations = false;
    // The multiply-adds in a window that keeps the device for some milliseconds.
    int64_t window_work = 0;
  };

  struct MultiplyOptions {
    bool transpose_a = false;
    bool transpose_b = false;
    bool add = false;  // To what the destination holds.
  };

  Backend(Traits traits, Pool::Options memory)
      : traits_(std::move(traits)), pool_(std::move(memory)) {}
  virtual ~Backend() = default;

  const Traits& traits() const { return traits_; }
  Pool& pool() { return pool_; }
  const Pool& pool() const { return pool_; }
  // Between int8 layers, values need the range of f32 and few of its digits.
  DType ActivationType(DType precision) const {
    if (!traits_.narrow_activations) return DType::kF32;
    return precision == DType::kI8 ? DType::kBF16 : precision;
  }

  // Fails with kUnimplemented where no kernel here serves such a layer.
  virtual Result<std::unique_ptr<Layer>> MakeLayer(const LayerSpec& spec,
                                                   const LayerWeights& weights) = 0;

  // Null where the back end has none for such a model.
  virtual std::unique_ptr<FusedStep> MakeFusedStep(const FusedStep::Layers& /*layers*/) {
    return nullptr;
  }

  // Waits for the operations so far.
  virtual void Wait() {}
  // The same, and returns the first failure since the last call.
  Status Finish();
  // Names the operations so far. Reached tells without waiting whether those have ended.
  virtual int64_t Mark() { return 0; }
  virtual bool Reached(int64_t /*mark*/) { return true; }
  bool ok() const { return status_.has_value(); }
  // Notes a failure, and returns ok().
  bool Record(Status status);
  // Whether the device has failed for good.
  virtual bool broken() const { return false; }

  Buffer Allocate(DType type, Extent extent);
  Buffer AllocateBytes(size_t bytes);  // Never empty.
  Buffer Zeros(Extent extent);
  virtual Staged Stage(DType type, Extent extent);
  Staged Stage(std::span<const int32_t> indices);
  // Host memory may be freed as soon as these return.
  Buffer Upload(const void* from, DType type, Extent extent);
  Buffer Upload(std::span<const float> values, Extent extent);
  Buffer Upload(std::span<const int32_t> indices);
  std::vector<float> DownloadFloats(const Matrix& from);
  Buffer CopyOf(const Matrix& from, DType type);
  // `from` itself where it has that type and no gaps, and otherwise a copy that `holder` keeps.
  Matrix Dense(const Matrix& from, DType type, Buffer& holder);

  // These three take matrices without gaps. Download has finished when it returns.
  virtual void Upload(const void* from, const Matrix& to) = 0;
  virtual void Download(const Matrix& from, void* to) = 0;
  virtual void Zero(const Matrix& matrix) = 0;
  // As Download, to staged memory, but it need not have finished.
  virtual void BeginDownload(const Matrix& from, void* to) { Download(from, to); }
  // Shares much work among threads. It has finished when it returns.
  virtual void CopyOnHost(std::span<const HostCopy> copies);

  // Converts between f32, f16 and bf16 on the way.
  virtual void Copy(const Matrix& from, const Matrix& to, const CopyOptions& options) = 0;
  void Copy(const Matrix& from, const Matrix& to) { Copy(from, to, {}); }

  // to = a b, accumulated in f32. All are f32, or of an activation type.
  virtual void Multiply(const Matrix& a, const Matrix& b, const Matrix& to,
                        MultiplyOptions options) = 0;

  // The rest take f32. Adds the sum of the rows of `from` to the only row of `to`.
  virtual void SumRows(const Matrix& from, const Matrix& to) = 0;
  virtual void Activate(Activation activation, const Matrix& values) = 0;
  // Turns the gradient at an activation's output `y` into that at its input.
  virtual void ActivateBackward(Activation activation, const Matrix& y, const Matrix& gradient) = 0;

  // Adds the sum of each group of the rows of `from` to its row of `to`.
  virtual void SumGroups(const Matrix& from, const Groups& groups, const Matrix& to) = 0;
  // Adds row i of `from` to row `to_rows[i]` of `to`, unless that is negative.
  void AddRows(const Matrix& from, std::span<const int32_t> to_rows, const Matrix& to);
  // Writes the sum of each row's squares to the column `to`.
  virtual void SumSquares(const Matrix& from, const Matrix& to) = 0;
  virtual void Score(const Scoring& scoring) = 0;
  virtual void Drop(const Dropout& dropout, const Matrix& values) = 0;
  virtual void Descend(const Descent& descent) = 0;

 private:
  Traits traits_;
  Pool pool_;
  Status status_;
};

}  // namespace rondo

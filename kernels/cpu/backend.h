// The CPU as a back end. Layers run our own kernels on weights that are packed at load, and other
// products are oneDNN's. Its operations have finished when they return.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>

#include "kernels/backend.h"
#include "kernels/cpu/instruction_set.h"
#include "kernels/cpu/processors.h"
#include "kernels/cpu/workers.h"
#include "kernels/layer_packer.h"

namespace rondo::cpu {

class Backend : public rondo::Backend, public LayerPacker {
 public:
  struct Options {
    int threads = 1;  // The most that compute at once, the caller among them.
    int64_t memory_limit = std::numeric_limits<int64_t>::max();
    const InstructionSet* instruction_set = &InstructionSets().front();
  };

  explicit Backend(const Options& options);

  Result<std::unique_ptr<Layer>> MakeLayer(const LayerSpec& spec,
                                           const LayerWeights& weights) final;
  Resumable PackLayer(LayerSpec spec, const LayerWeights& weights,
                      std::unique_ptr<Layer>& made) override;

  const InstructionSet& instruction_set() const { return kernels_; }
  const Workers& workers() const { return workers_; }
  // For work of the caller's own, between operations.
  Workers& workers() { return workers_; }

  using rondo::Backend::Copy;
  using rondo::Backend::Upload;
  void Upload(const void* from, const Matrix& to) override;
  void Download(const Matrix& from, void* to) override;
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

 private:
  const InstructionSet& kernels_;
  Workers workers_;
};

}  // namespace rondo::cpu

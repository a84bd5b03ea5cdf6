// A trainer's weights, gradients and moments on a device.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "kernels/backend.h"
#include "server/model/gradients/flat_layout.h"
#include "server/model/training/trainer_state.h"

namespace rondo {

// Each kind is one buffer, with the tensors that train first, so one operation updates them all.
// Its work is operations of the back end, which outlives it.
class FlatParameters {
 public:
  FlatParameters(Backend& backend, const TrainerState& state);

  const FlatLayout& layout() const { return layout_; }
  const Matrix& weights() const { return weights_; }
  const Matrix& gradients() const { return gradients_; }
  // Empty where there is no such tensor, and the gradient also where it does not train.
  Matrix weight(const std::string& name) const { return layout_.Within(weights_, name); }
  Matrix gradient(const std::string& name) const { return layout_.Within(gradients_, name); }

  void ZeroGradients() const { backend_.Zero(gradients_); }
  // Waits for the device.
  double GradientNorm() const;
  // Leaves the `idle` tensors as they are. It allocates nothing, so it does not fail halfway.
  void Descend(Descent descent, const std::set<std::string>& idle) const;

  NamedTensors DownloadWeights() const { return Download(weights_); }
  void DownloadMoments(Optimizer& to) const;

 private:
  Buffer Upload(const NamedTensors& tensors, int64_t size) const;
  NamedTensors Download(const Matrix& all) const;

  Backend& backend_;
  FlatLayout layout_;
  Buffer weights_, gradients_, first_moments_, second_moments_;
};

}  // namespace rondo

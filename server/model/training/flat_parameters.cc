#include "server/model/training/flat_parameters.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>

namespace rondo {
namespace {

// The buffers have rows of this width, so that many threads share a sum. Zeros fill them up.
constexpr int64_t kWidth = 1024;

}  // namespace

FlatParameters::FlatParameters(Backend& backend, const TrainerState& state) : backend_(backend) {
  const auto place = [&](bool trains) {
    for (const auto& [name, tensor] : state.weights) {
      if (state.optimizer.first_moments.contains(name) == trains) layout_.Add(name, tensor.shape);
    }
    layout_.RoundUp(kWidth);
    return layout_.size;
  };
  const int64_t trained = place(/*trains=*/true);
  weights_ = Upload(state.weights, place(/*trains=*/false));
  gradients_ = Upload({}, trained);
  first_moments_ = Upload(state.optimizer.first_moments, trained);
  if (!state.optimizer.settings.is_sgd())
    second_moments_ = Upload(state.optimizer.second_moments, trained);
}

Buffer FlatParameters::Upload(const NamedTensors& tensors, int64_t size) const {
  Buffer all = backend_.Zeros({size / kWidth, kWidth});
  for (const auto& [name, tensor] : tensors)
    backend_.Upload(tensor.bytes.data(), layout_.Within(all, name));
  return all;
}

NamedTensors FlatParameters::Download(const Matrix& all) const {
  NamedTensors tensors;
  for (const auto& [name, place] : layout_.places) {
    if (const Matrix own = layout_.Within(all, name); own.data != nullptr) {
      Tensor& tensor = tensors[name] = Tensor::Zeros(DType::kF32, place.shape);
      backend_.Download(own, tensor.bytes.data());
    }
  }
  return tensors;
}

void FlatParameters::DownloadMoments(Optimizer& to) const {
  to.first_moments = Download(first_moments_);
  to.second_moments = Download(second_moments_);
}

double FlatParameters::GradientNorm() const {
  const Buffer sums = backend_.Allocate(DType::kF32, {gradients_.rows, 1});
  backend_.SumSquares(gradients_, sums);
  return std::sqrt(std::ranges::fold_left(backend_.DownloadFloats(sums), 0.0, std::plus()));
}

void FlatParameters::Descend(Descent descent, const std::set<std::string>& idle) const {
  int64_t first = 0;
  const auto descend_to = [&](int64_t end) {
    const auto part = [&](const Matrix& all) {
      return all.empty() ? Matrix() : all.Rows(0, 1).Columns(first, end - first);
    };
    descent.gradients = part(gradients_);
    descent.weights = part(weights_);
    descent.first_moments = part(first_moments_);
    descent.second_moments = part(second_moments_);
    backend_.Descend(descent);
  };
  for (const std::string& name : idle) {  // Those that train lie in the order of their names.
    if (gradient(name).empty()) continue;
    descend_to(layout_.places.at(name).first);
    first = layout_.places.at(name).end();
  }
  descend_to(gradients_.size());
}

}  // namespace rondo

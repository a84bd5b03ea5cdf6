// One batch through cuDNN, in a CUDA graph with memory of its own: ready to be timed.
#pragma once

#include <span>

#include "kernels/cuda/graph.h"
#include "kernels/cudnn/rnn.h"

namespace rondo::cudnn {

// Starts from zero states. The Rnn outlives it.
class Trial {
 public:
  // Copies the packed `x`, and `dy` for a backward pass, and runs once. Without states, cuDNN
  // neither reads a first one nor writes a last one.
  static Result<Trial> Create(const Rnn& rnn, std::span<const int32_t> lengths, Pass pass,
                              const Matrix& x, const Matrix& dy, bool with_states = false);

  // Forward, and for a backward pass every gradient. An operation of the Rnn's context.
  void Run() const;

  const Matrix& y() const { return y_; }
  const Matrix& dx() const { return dx_; }
  const Matrix& dweights() const { return dweights_; }
  const Rnn::Plan& plan() const { return plan_; }

 private:
  cuda::Context* context_ = nullptr;
  Rnn::Plan plan_;
  Buffer x_, y_, dx_, dy_, dweights_, states_, workspace_, reserve_;
  cuda::CudaGraph graph_;
};

}  // namespace rondo::cudnn

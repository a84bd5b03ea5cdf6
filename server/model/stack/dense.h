// The layers before or after a stack, which compute in f32.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/resumable.h"
#include "server/model/bare_stack.h"

namespace rondo {

// Takes the gradient of the parameter with that name.
using GradientSink = std::function<void(const std::string& parameter, const Matrix& gradient)>;
// Gives the parameter with that name, in f32, or an empty matrix where the name is empty.
using ParameterSource = std::function<Matrix(const std::string& parameter)>;

// The back end and the operations outlive it.
class DenseLayers {
 public:
  // One batch's way through the layers.
  struct Trace {
    Pass pass = Pass::kForward;  // The last that will run.
    Matrix last_tokens;          // For a last-step layer.
    // The dropout on each of the values, or none, and its key.
    std::span<const float> dropout;
    uint32_t key = 0;
    std::vector<Buffer> owned;
    std::vector<Matrix> undropped, values;  // The input, and each layer's output.
  };

  DenseLayers(Backend& backend, std::span<const Operation> operations);

  void Replace(const ParameterSource& parameters) const;

  // Leaves the result in `trace.values.back()`, which lives as long as `trace` and `x`.
  Resumable Forward(Matrix x, Trace& trace) const;

  // Turns the gradient at the output into that at the input. `sink` may be empty.
  Resumable Backward(Buffer& gradient, const Trace& trace, const GradientSink& sink) const;

 private:
  struct Weights {
    Buffer weight, bias;
  };

  static Dropout DropoutAt(const Trace& trace, size_t index);
  void AddValue(const Matrix& value, Trace& trace) const;
  // Calls `work` with the first and the count of a window's worth of rows at a time.
  Resumable InWindows(int64_t rows, int64_t work_per_row,
                      std::function<void(int64_t, int64_t)> work) const;

  Backend& backend_;
  std::span<const Operation> operations_;
  std::vector<Weights> weights_;  // For each operation.
};

}  // namespace rondo

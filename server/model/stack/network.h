// A bare stack's layers on a back end, from a batch's x to its y and back.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/stack.h"
#include "server/model/stack/batch.h"
#include "server/model/stack/dense.h"

namespace rondo {

// Gives what a parameter's gradient is added to, or an empty matrix where that is not wanted.
using GradientSums = std::function<Matrix(const std::string& parameter, Extent extent)>;

// Its work is operations of the back end. That and the model outlive it.
class Network {
 public:
  using Ports = std::array<const char*, 2>;

  // One batch's way through the layers. `last` is the last pass that will run.
  struct Trace : KeptPass {
    // With the dropout of those notes, by that key.
    Trace(const Network& network, Packing order, Pass last, const TrainingNotes& notes = {},
          uint32_t key = 0);

    const Matrix& y() const { return after.values.back(); }

    Packing packing;
    std::vector<int32_t> ids;  // Where x is token ids.
    Buffer x, last_tokens;
    DenseLayers::Trace before, after;
    StackPass stack;
  };

  // `precision` is that of the stack's products.
  Network(Backend& backend, const BareStack& model, DType precision);

  // Comes first: puts the model's weights on the back end.
  Resumable Load();
  // As Stack::Replace, for every parameter.
  Resumable Replace(ParameterSource parameters);

  std::string_view kernel(Pass pass, int64_t batch, int64_t steps) const {
    return stack_.kernel(pass, batch, steps);
  }
  // A line for each layer, with the kernels that serve so many streams.
  std::string Explain(int64_t streams, bool fused) const;
  const Matrix& embedding() const { return embedding_; }
  // What y has a row for.
  Batch::Rows y_rows() const {
    return model_.last_step() ? Batch::Rows::kLastSteps : Batch::Rows::kTokens;
  }

  // Between those two ports of a batch and a state, or the gradient at one.
  Resumable GatherState(const Batch& batch, Ports ports, StateBuffers& to) const;
  static Resumable ScatterState(const Batch& batch, const StateBuffers& from, Ports ports);

  // Advances `state` in place.
  Resumable Forward(const Batch& batch, State state, Trace& trace) const;
  // From the gradient at y, which it spends, and those that the batch has at the last states. It
  // gives the batch those at x and at the first states that it wants. `sums` may be empty.
  Resumable Backward(const Batch& batch, Buffer& gradient, Trace& trace,
                     const GradientSums& sums) const;

 private:
  void AddEmbeddingGradient(const Matrix& dx, const Trace& trace, const Matrix& to) const;

  const BareStack& model_;
  Backend& backend_;
  Stack stack_;
  Buffer embedding_;
  DenseLayers before_, after_;
};

}  // namespace rondo

// A bare stack's layers on a back end, from a batch's x to its y and back.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/stack.h"
#include "server/model/stack/batch.h"
#include "server/model/stack/dense.h"

namespace rondo {

// Its work is operations of the back end. That and the model outlive it.
class Network {
 public:
  // One batch's way through the layers. `last` is the last pass that will run.
  struct Trace : KeptPass {
    Trace(const Network& network, Packing order, Pass last);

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

  // Advances `state` in place.
  Resumable Forward(const Batch& batch, State state, Trace& trace) const;
  // Turns the gradient at y into that at x, and `dstate` likewise. `sink` may be empty. It gets the
  // gradient of every parameter but the embedding.
  Resumable Backward(Buffer& gradient, State dstate, Trace& trace, const GradientSink& sink) const;
  // Adds the embedding's gradient to `to`.
  void AddEmbeddingGradient(const Matrix& dx, const Trace& trace, const Matrix& to) const;

 private:
  const BareStack& model_;
  Backend& backend_;
  Stack stack_;
  Buffer embedding_;
  DenseLayers before_, after_;
};

}  // namespace rondo

// Fills the fields that several kinds of request share. `put` makes a message stand for a tensor.
#pragma once

#include "client/cpp/inputs.h"
#include "proto/translate.h"

namespace rondo {

struct CopyTensor {
  void operator()(v1::Tensor& message, const TensorView& view) const {
    message = CopyToProto(view);
  }
};

// All entries exist before any is put, since a map that grows may move them.
void PutNamed(const NamedViews& views, TensorMap& messages, auto& put) {
  for (const auto& [name, view] : views) messages.try_emplace(name);
  for (const auto& [name, view] : views) put(messages.at(name), view);
}

template <typename Request, typename Put = CopyTensor>
Request RequestWith(const Inputs& inputs, Put&& put = {}) {
  Request request;
  put(*request.mutable_x(), inputs.x);
  if (inputs.lengths) put(*request.mutable_lengths(), *inputs.lengths);
  if (inputs.h0) put(*request.mutable_h0(), *inputs.h0);
  if (inputs.c0) put(*request.mutable_c0(), *inputs.c0);
  request.set_batch_first(inputs.batch_first);
  request.set_time_first(inputs.time_first);
  return request;
}

template <typename Request, typename Put = CopyTensor>
Request RequestWith(const NamedViews& inputs, Put&& put = {}) {
  Request request;
  PutNamed(inputs, *request.mutable_inputs(), put);
  return request;
}

template <typename Request, typename Put = CopyTensor>
Request WithGradients(Request request, const OutputGradients& gradients, Put&& put = {}) {
  if (gradients.dy) put(*request.mutable_dy(), *gradients.dy);
  if (gradients.dhn) put(*request.mutable_dhn(), *gradients.dhn);
  if (gradients.dcn) put(*request.mutable_dcn(), *gradients.dcn);
  return request;
}

template <typename Request, typename Put = CopyTensor>
Request WithGradients(Request request, const NamedViews& gradients, Put&& put = {}) {
  PutNamed(gradients, *request.mutable_output_gradients(), put);
  return request;
}

}  // namespace rondo

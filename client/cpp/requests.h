// Fills the fields that several kinds of request share.
#pragma once

#include "client/cpp/inputs.h"
#include "proto/translate.h"

namespace rondo {

template <typename Request>
Request RequestWith(const Inputs& inputs) {
  Request request;
  *request.mutable_x() = CopyToProto(inputs.x);
  if (inputs.lengths) *request.mutable_lengths() = CopyToProto(*inputs.lengths);
  if (inputs.h0) *request.mutable_h0() = CopyToProto(*inputs.h0);
  if (inputs.c0) *request.mutable_c0() = CopyToProto(*inputs.c0);
  request.set_batch_first(inputs.batch_first);
  request.set_time_first(inputs.time_first);
  return request;
}

template <typename Request>
Request RequestWith(const NamedViews& inputs) {
  Request request;
  CopyToProto(inputs, *request.mutable_inputs());
  return request;
}

template <typename Request>
Request WithGradients(Request request, const OutputGradients& gradients) {
  if (gradients.dy) *request.mutable_dy() = CopyToProto(*gradients.dy);
  if (gradients.dhn) *request.mutable_dhn() = CopyToProto(*gradients.dhn);
  if (gradients.dcn) *request.mutable_dcn() = CopyToProto(*gradients.dcn);
  return request;
}

template <typename Request>
Request WithGradients(Request request, const NamedViews& gradients) {
  CopyToProto(gradients, *request.mutable_output_gradients());
  return request;
}

}  // namespace rondo

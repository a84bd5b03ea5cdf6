// Between a bare stack's own tensors and those by name: its ONNX file's, or else Request's.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/model/call.h"

namespace rondo {

// The input for that port, which has its type and fits its shape.
Result<TensorView> TakeInput(const Model& model, const Port& port, const NamedViews& inputs);

// What a call by name may have besides the signature's inputs.
std::vector<std::string> OptionalInputsOf(const BareStack& stack);

// Makes a request by a stack's own names, such as "x" and "y", one with those fields.
Status ByStackNames(const Model& model, Request& request);

// A request `by_name` says "grad.x" for dx, and so on. NameGradients gives its reply those names.
Result<Call> CheckStackBackward(const Model& model, Request request, bool by_name,
                                const CallLimits& limits);
void NameGradients(NamedTensors& gradients);

// As Call::CheckNamed and Call::CheckChunks.
Result<Call> BindCall(const Model& model, const NamedViews& inputs, const CallLimits& limits);
Result<Call> BindChunks(const Model& model, const NamedViews& inputs, int64_t chunks,
                        const CallLimits& limits);

// An output of the ONNX file, from the reply to such a call.
Tensor ReadBoundOutput(const BareStack& stack, const Call& call, const Binding& binding,
                       const NamedTensors& reply);

}  // namespace rondo

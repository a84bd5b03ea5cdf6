// Guesses from a graph's structure which of its outputs is the next value of which input.
#pragma once

#include <string>

#include "onnx/onnx.pb.h"
#include "rondo/v1/config.pb.h"
#include "server/model/signature.h"

namespace rondo::onnx {

// A note with `config` and the states to add to it. Empty where it has some, or none are found.
std::string SuggestState(const Graph& graph, const Signature& signature, v1::ModelConfig config);

}  // namespace rondo::onnx

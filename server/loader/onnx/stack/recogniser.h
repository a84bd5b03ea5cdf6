// Proves by rule that an ONNX graph is a bare stack, and gives its layers.
//
// No value is ever computed from an input. tracer.h follows the nodes with symbols, which say where
// each element came from at any number of steps and any batch.
#pragma once

#include "base/result.h"
#include "onnx/onnx.pb.h"
#include "rondo/v1/config.pb.h"
#include "server/model/bare_stack.h"

namespace rondo::onnx {

// No input of the file has an initializer. An error says why the graph is no native model, and ends
// a sentence.
Result<BareStack> RecogniseStack(const Model& file, const v1::ModelConfig& config,
                                 int64_t memory_bytes);

}  // namespace rondo::onnx

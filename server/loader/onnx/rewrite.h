// Changes to a graph that leave what it computes as it is.
#pragma once

#include "base/result.h"
#include "onnx/onnx.pb.h"
#include "rondo/v1/config.pb.h"

namespace rondo::onnx {

// Makes constants of the inputs that have a default, and of those that the config fixes.
Status FixConstants(Model& model, const v1::ModelConfig& config);

// Adds the nodes of a value that has the type and the shape of `input`, and that number throughout.
Result<Value> AddFilledLike(Graph& graph, const Value& input, double value,
                            const std::string& name);

// ONNX Runtime has no batch-first recurrent operators, so those get transposes around them.
void RemoveBatchFirstLayouts(Model& model);

// Exporters declare wrong shapes, which ONNX Runtime would build on. It infers the true ones.
void ForgetInnerShapes(Model& model);

}  // namespace rondo::onnx

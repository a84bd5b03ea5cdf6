// What a graph's config makes of its inputs and outputs.
#pragma once

#include <span>

#include "base/result.h"
#include "onnx/onnx.pb.h"
#include "rondo/v1/config.pb.h"
#include "server/model/signature.h"

namespace rondo::onnx {

// Also puts the file's inputs and outputs in the order that Signature describes. The signature's
// outputs have only their names until SetOutputs.
Result<Signature> ReadSignature(Model& file, const v1::ModelConfig& config);

// `declared` has the outputs as the file declared them. Exporters get those wrong, so each size
// that has been `inferred` takes their place. An empty shape there says nothing.
Status SetOutputs(const Graph& declared, std::span<const Shape> inferred,
                  const v1::ModelConfig& config, Signature& signature);

}  // namespace rondo::onnx

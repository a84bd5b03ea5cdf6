// Gives a model from an ONNX file its backward pass.
#pragma once

#include "base/result.h"
#include "onnx/onnx.pb.h"
#include "rondo/v1/config.pb.h"
#include "server/loader/load_limits.h"
#include "server/loader/onnx/import/importer.h"
#include "server/model/model.h"

namespace rondo::onnx {

// The file is as ReadSignature leaves it, and `importer` has it open. `declared` has its outputs in
// their own order. The graphs for gradients are opened on first use.
Status AddGradients(Model file, const Graph& declared, const Importer& importer,
                    const Signature& signature, const v1::ModelConfig& config,
                    const LoadLimits& limits, rondo::Model& model);

// For gradients by the file's own names. A file that the engine cannot take as a graph gets none.
Status AddGradientsToStack(Model file, const v1::ModelConfig& config, const LoadLimits& limits,
                           rondo::Model& model);

}  // namespace rondo::onnx

// Serves an ONNX file as it is: on the engine where that can be, and else on ONNX Runtime.
#pragma once

#include <string>

#include "base/result.h"
#include "onnx/onnx.pb.h"
#include "rondo/v1/config.pb.h"
#include "server/loader/load_limits.h"
#include "server/model/model.h"

namespace rondo::onnx {

// `declared` has the inputs and outputs as the file declared them. The model has a reason only
// where the engine does not take it.
Result<rondo::Model> BuildGraphModel(Model file, const Graph& declared,
                                     const v1::ModelConfig& config, std::string hash,
                                     const LoadLimits& limits);

}  // namespace rondo::onnx

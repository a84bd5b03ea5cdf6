// Triton's ensembles, as pipelines of tensors.
#pragma once

#include "base/result.h"
#include "rondo/v1/config.pb.h"
#include "triton/config.pb.h"

namespace rondo {

Result<v1::ModelConfig> PipelineOfEnsemble(const triton::ModelConfig& ensemble);

}  // namespace rondo

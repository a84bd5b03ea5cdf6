// The two kinds of pipeline. Each gives the model but for its version, config, precision and
// members, which are all that the config names.
#pragma once

#include "server/loader/pipeline/stage.h"

namespace rondo::pipeline {

Result<Model> BuildOfAudio(const v1::ModelConfig& config, Members members, DType precision);
Result<Model> BuildOfTensors(const v1::ModelConfig& config, Members members, DType precision);

}  // namespace rondo::pipeline

// A served model as a stage of a pipeline of tensors, which calls it once, at any shapes.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/loader/pipeline/stage.h"
#include "server/model/triton_interface.h"

namespace rondo::pipeline {

// Its `build` takes and gives whole tensors, in the shapes that the model's callers know.
struct TensorStage : Stage {
  std::vector<Port> inputs, outputs;
  std::vector<TritonInterface::Control> controls;  // They are among the inputs.
};

// The model keeps the states that the config does not give it as inputs.
TensorStage CallWithTensors(const std::shared_ptr<const Model>& member,
                            const v1::StageConfig& config, const std::string& prefix);

}  // namespace rondo::pipeline

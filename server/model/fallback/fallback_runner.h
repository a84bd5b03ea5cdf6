// Runs a file on ONNX Runtime, call by call and forward only.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "server/model/runner.h"

namespace rondo {

// Only a CPU takes it. Both arguments outlive the runner.
std::unique_ptr<ModelRunner> MakeFallbackRunner(Backend& backend, const Model& model,
                                                const Fallback& fallback);

}  // namespace rondo

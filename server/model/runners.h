// Picks the runner for a model's kind of computation.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "server/model/runner.h"

namespace rondo {

// Both arguments outlive the runner.
std::unique_ptr<ModelRunner> MakeRunner(Backend& backend, const Model& model);

}  // namespace rondo

// Picks the runner for a model's kind of computation.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "server/model/runner.h"

namespace rondo {

// Both arguments outlive the runner.
std::unique_ptr<ModelRunner> MakeRunner(Backend& backend, const Model& model);

// Whether one row of a call with checked token ids may fail while the others go on. The runner is
// the model's. Any thread may ask.
bool CanRowFail(const Model& model, ModelRunner& runner, const Call& call);

}  // namespace rondo

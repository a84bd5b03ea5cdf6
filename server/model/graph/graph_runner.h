// Runs a graph model forward on the engine.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "server/model/runner.h"

namespace rondo {

// Each row of a call is a sequence of the engine, at the caller's own shapes. So no caller can see
// another, and those with equal shapes share a batch. Both arguments outlive the runner.
std::unique_ptr<ModelRunner> MakeGraphRunner(Backend& backend, const Model& model);

// Whether a call that is ready runs on the engine, in a graph that no value can make fail.
bool IsCompiledWithoutFaults(const Call& call);

}  // namespace rondo

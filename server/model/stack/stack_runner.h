// Runs a bare stack, forward and backward, on any back end.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "server/model/model.h"
#include "server/model/runner.h"

namespace rondo {

// Its Load fails with kUnimplemented where no kernel of the back end serves the stack. Both
// arguments outlive the runner.
std::unique_ptr<ModelRunner> MakeStackRunner(Backend& backend, const Model& model);

}  // namespace rondo

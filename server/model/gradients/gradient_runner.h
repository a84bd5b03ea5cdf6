// Gives a served model the backward pass of its graph.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "server/model/runner.h"

namespace rondo {

// Takes the calls that have a graph pass, and leaves all others to `runner`. Its weights go to the
// device with the first such call. The back end and the model outlive it.
std::unique_ptr<ModelRunner> WithGradients(Backend& backend, const Model& model,
                                           std::unique_ptr<ModelRunner> runner);

}  // namespace rondo

// The tasks that are one kind of operation of a back end.
#pragma once

#include <span>

#include "engine/tasks/device_tensor.h"
#include "graph/graph.h"

namespace rondo::engine {

// As the nodes of those names. The views show the two tensors.
Resumable RunMatrixProduct(Backend& backend, std::span<const graph::View> views, DeviceTensor left,
                           DeviceTensor right, DeviceTensor to);

Resumable RunScatter(Backend& backend, DeviceTensor values, DeviceTensor indices, DeviceTensor to);

}  // namespace rondo::engine

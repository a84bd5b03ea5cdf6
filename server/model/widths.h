// Widths that a graph would run on, but that its config or its training rules out.
#pragma once

#include "server/model/call.h"

namespace rondo {

// For a call of a graph that has its step's shapes. `given` has the tensors that came with it.
Status CheckWidth(const Model& model, const Call& call, const NamedViews& given);

}  // namespace rondo

// Checks Triton's reshapes and controls against a model's inputs and outputs.
#pragma once

#include "base/result.h"
#include "rondo/v1/config.pb.h"
#include "server/model/triton_interface.h"

namespace rondo {

Result<TritonInterface> InterfaceOf(const v1::TritonSettings& settings, const Signature& signature);

}  // namespace rondo

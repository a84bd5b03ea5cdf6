// Builds a model from a PyTorch state_dict and its config.
#pragma once

#include <string_view>

#include "base/result.h"
#include "base/tensor.h"
#include "files/safetensors.h"
#include "rondo/v1/config.pb.h"
#include "server/model/model.h"

namespace rondo {

// In a file's metadata, where rondo.save records which axis its module has first.
inline constexpr const char* kLayoutKey = "rondo.layout";
inline constexpr const char* kBatchFirstLayout = "batch_first";

// `json` is the config: "{}" where there is no file. Where the two do not settle what the model
// computes, the error holds a config to paste. The name and the version are left to the caller.
Result<Model> BuildModel(NamedTensors tensors, std::string_view json,
                         const Metadata& metadata = {});
// The same for the layers alone.
Result<BareStack> BuildStack(NamedTensors tensors, const v1::ModelConfig& config,
                             const Metadata& metadata = {});
Model ModelOfStack(BareStack stack, const v1::ModelConfig& config);

}  // namespace rondo

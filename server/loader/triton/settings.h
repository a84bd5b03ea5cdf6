// From Triton's words for states, controls and shapes to Rondo's.
#pragma once

#include <filesystem>

#include "base/result.h"
#include "base/tensor.h"
#include "rondo/v1/config.pb.h"
#include "triton/config.pb.h"

namespace rondo {

// A state of no file. A model that Triton gives sequences, and nothing to carry, has it alone.
inline constexpr const char* kEmptyState = "rondo/sequence";

// `folder` is the model's.
Result<v1::TritonSettings> SettingsOf(const triton::ModelConfig& config,
                                      const std::filesystem::path& folder);

// The shape that the model gets or gives: after any reshape, and with the batch's axis.
Shape InnerShape(const triton::ModelConfig& config, const triton::Tensor& tensor);

}  // namespace rondo

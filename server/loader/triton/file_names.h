// What Triton keeps in a model's folder, beside the versions.
#pragma once

#include <string_view>

namespace rondo {

inline constexpr std::string_view kTritonConfigName = "config.pbtxt";
inline constexpr std::string_view kInitialStateFolder = "initial_state";

}  // namespace rondo

// The 8-bit floats of safetensors files.
#pragma once

#include <string>
#include <string_view>

namespace rondo {

// Whether a type such as "F8_E4M3" is one.
bool IsFloat8(std::string_view type);

// The same values in bf16, which holds each of them exactly.
std::string WidenFloat8(std::string_view type, std::string_view bytes);

}  // namespace rondo

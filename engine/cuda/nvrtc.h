// Compiles CUDA C++ at run time. NVRTC is loaded on first use, and needs no GPU.
#pragma once

#include <memory>
#include <string>

#include "base/result.h"

namespace rondo::engine::cuda {

// Machine code for that compute capability, such as 90. The latest results are kept, so the same
// text is compiled once. Any thread may call it.
Result<std::shared_ptr<const std::string>> CompileSource(const std::string& text, int capability);

}  // namespace rondo::engine::cuda

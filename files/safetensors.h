// The safetensors format: the length of a JSON header, the header, and the tensors' bytes.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "base/result.h"
#include "base/tensor.h"

namespace rondo {

// The free text in a file's header.
using Metadata = std::map<std::string, std::string>;

// Refuses a file whose tensors overlap, leave it, or do not fill it. 8-bit floats become bf16. A
// tensor of another type that DType lacks is its bytes, as DType::kOpaque.
Result<NamedTensors> ParseSafetensors(std::string_view file, Metadata* metadata = nullptr);
std::string SerializeSafetensors(const NamedTensors& tensors, const Metadata& metadata = {});

// The same on files. Errors name the file.
Result<NamedTensors> ReadSafetensors(const std::filesystem::path& path,
                                     Metadata* metadata = nullptr);
Status WriteSafetensors(const std::filesystem::path& path, const NamedTensors& tensors,
                        const Metadata& metadata = {});

}  // namespace rondo

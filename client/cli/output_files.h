// The files that the commands leave. Their endings choose their formats.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/cli/commands.h"
#include "files/new_file.h"

namespace rondo::cli {

enum class FileFormat : uint8_t { kSafetensors, kNpz, kNpy, kCsv, kAudio };

FileFormat FormatOfOutput(const std::filesystem::path& path);
// That the name promises no other format than those.
Status CheckOutputName(const std::filesystem::path& path);
// That no two outputs are one file, and that none would replace an input of another kind.
Status CheckDistinctFiles(const FileCall& call, bool input_has_tensors);

// There is one tensor, unless the format holds several.
Result<std::string> SerializeTensors(const OutputFile& file, const NamedTensors& tensors);

// A CSV file's delimiter, and the names of so many columns of one output.
char DelimiterOf(const std::filesystem::path& path);
std::vector<std::string> ColumnNames(std::string_view output, int64_t count);

// None replaces an earlier file until all are on the disk.
Status CommitAll(std::span<NewFile> files);

// Says on standard error what it wrote, and `how` that came about.
Status WriteOutputs(const FileCall& call, const NamedTensors& tensors, std::string_view how);

}  // namespace rondo::cli

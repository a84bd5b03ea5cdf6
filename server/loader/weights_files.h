// The files in which people keep weights, and what to do with those that the server cannot take.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "server/loader/folders.h"

namespace rondo {

// Of two files with one stem, the one of the earlier format counts.
enum class WeightsFormat : uint8_t { kSafetensors, kOnnx, kPyTorch, kKeras, kTensorFlow, kOther };

struct WeightsFile {
  // By the path's ending, in any case.
  static std::optional<WeightsFile> Of(const std::filesystem::path& path);

  bool servable() const { return format <= WeightsFormat::kOnnx; }

  std::filesystem::path path;
  std::string stem;  // The file's name before its ending.
  WeightsFormat format = WeightsFormat::kOther;
};

// Those among the entries of one folder, with the one that counts first.
std::vector<WeightsFile> WeightsAmong(const Paths& paths);

bool BeginsAsOnnx(const std::filesystem::path& path);

// The cause and the remedy, where the file's name or its first bytes show that it cannot be served.
std::optional<std::string> DiagnoseWeights(const WeightsFile& file);

}  // namespace rondo

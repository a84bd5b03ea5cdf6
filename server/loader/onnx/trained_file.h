// Writes trained weights into an ONNX file.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/result.h"
#include "files/safetensors.h"
#include "server/loader/load_limits.h"
#include "server/model/model.h"

namespace rondo::onnx {

// A file with its config. All outlive it.
struct StoredFile {
  Result<rondo::Model> Build() const;
  Metadata ReadMetadata() const;

  // The same file, whole in itself, with the weights of a trainer of `trained`, and with `added` in
  // its metadata. What the file has no place for is left out, so its model needs to be checked.
  Result<std::string> With(const rondo::Model& trained, const NamedTensors& weights,
                           Metadata added) const;

  std::string_view bytes;
  std::filesystem::path folder;  // Of its external data.
  std::string_view config;
  LoadLimits limits;
};

}  // namespace rondo::onnx

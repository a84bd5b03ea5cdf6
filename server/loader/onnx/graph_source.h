// Opens a file for the engine, and finds shapes at which it imports.
#pragma once

#include <cstdint>
#include <vector>

#include "base/result.h"
#include "onnx/onnx.pb.h"
#include "server/loader/load_limits.h"
#include "server/loader/onnx/import/importer.h"
#include "server/model/model.h"

namespace rondo::onnx {

struct TriedSource {
  GraphSource source;
  std::shared_ptr<const Importer> importer;
  // At its known shapes.
  std::vector<Shape> output_shapes;
  int64_t work = 1;
};

// A file does not say which open sizes it takes. These suit steps, text, pictures and audio.
std::vector<std::vector<Shape>> ShapesToTry(const Signature& signature);

// The file's inputs and outputs are in the signature's order. An error names the node at fault.
Result<TriedSource> OpenGraphSource(const Model& file, const Signature& signature,
                                    const LoadLimits& limits);

}  // namespace rondo::onnx

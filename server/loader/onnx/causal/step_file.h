// Makes of a causal file of whole sequences a file of one step of one sequence.
//
// It proves by a rule for each operator that the steps give the whole sequence's outputs, at every
// length. It runs nothing on sample sizes or values.
#pragma once

#include <cstdint>

#include "base/result.h"
#include "onnx/onnx.pb.h"
#include "rondo/v1/config.pb.h"

namespace rondo::onnx::causal {

struct StepFile {
  Model file;              // With the same initializers and metadata. All its sizes are fixed.
  v1::ModelConfig config;  // Its states and held inputs.
  bool uses_time = false;  // Whether anything runs along that axis.
  bool batch_first = false;
};

// Takes a file that the importer takes, as FixConstants and RemoveBatchFirstLayouts leave it. The
// error names the node that looks ahead, or that no rule covers. It is kNotFound where nothing runs
// along an open axis.
//
// Snapshots rely on the states and their order, which follow from the file alone.
Result<StepFile> MakeStepFile(Model file, int64_t memory_bytes);

}  // namespace rondo::onnx::causal

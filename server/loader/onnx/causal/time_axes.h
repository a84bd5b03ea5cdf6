// The open axes of a file's inputs that may be time.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "onnx/onnx.pb.h"

namespace rondo::onnx::causal {

// For each input, its axis of time if it has one.
using TimeAxes = std::vector<std::optional<int64_t>>;

// One for each open size. Sizes of one name are the same. Where an input lacks that name and has as
// many open sizes as the input that has it, the one in the same turn is the same too.
std::vector<TimeAxes> PossibleTimeAxes(const Graph& graph);

std::vector<int64_t> OpenAxes(const Value& input);

}  // namespace rondo::onnx::causal

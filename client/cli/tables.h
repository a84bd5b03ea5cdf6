// A CSV file as one sequence, with a row for each step.
#pragma once

#include "client/cli/commands.h"
#include "files/csv.h"

namespace rondo::cli {

Result<Table> ReadTable(const FileCall& call, const v1::ModelInfo& model);

// The model's input. Where that is an x, the call gets a layout.
Result<NamedTensors> TensorsOf(const Table& table, const v1::ModelInfo& model, FileCall& call);

}  // namespace rondo::cli

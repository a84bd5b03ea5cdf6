// All that a trainer is, apart from its model: what a checkpoint holds.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "server/model/training/optimizer.h"

namespace rondo {

struct StepReport {
  std::optional<double> loss;
  double gradient_norm = 0;
  bool skipped = false;
};

// Tells a trainer's own versions of its model from those of others.
struct TrainerOrigin {
  // Of the version that training began with.
  int64_t version = 0;
  std::string hash;
  // A random name for each trainer whose checkpoint led to this one, and last its own.
  std::vector<std::string> trainers;
};

struct TrainerState {
  std::string model;
  DType precision = DType::kF32;
  std::set<std::string> frozen;
  Optimizer optimizer;
  NamedTensors weights;
  NamedTensors carried;  // The last step's final states, or nothing for the first ones.
  int64_t steps = 0;
  StepReport last;

  // A checkpoint may lack these four.
  uint64_t seed = 0;
  std::optional<uint32_t> last_checksum;  // Of the last step's request.
  std::string layers;                     // In words.
  TrainerOrigin origin;
};

}  // namespace rondo

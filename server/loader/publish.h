// Adds trained weights to the folder of models.
//
// A model's folder keeps the last number that was published in ".last-version", so that no number
// is used twice. A published file names its trainer in its metadata, as "rondo.publisher".
#pragma once

#include <cstdint>
#include <filesystem>

#include "base/result.h"
#include "server/loader/load_limits.h"
#include "server/model/model.h"
#include "server/model/training/trainer_state.h"

namespace rondo {

struct Publication {
  const Model& model;  // For the layers.
  const NamedTensors& weights;
  const TrainerOrigin& origin;
  int64_t highest_served = 0;  // Which may be gone from the folder.
  bool force = false;          // Even over a newer version of someone else's.
  LoadLimits limits;
};

struct Published {
  int64_t version = 0;
  bool is_wanted = true;  // False where the config's "versions" leaves it out.
};

// Writes the model's next version. That appears whole or not at all, also where several servers
// share the folder.
Result<Published> PublishVersion(const std::filesystem::path& folder,
                                 const Publication& publication);

}  // namespace rondo

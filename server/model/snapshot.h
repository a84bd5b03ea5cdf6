// A sequence's state outside a server. Users store these, so every format stays readable.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "base/tensor.h"
#include "server/model/model.h"
#include "server/model/remainder.h"

namespace rondo {

// It owns no bytes or names.
struct Snapshot {
  static constexpr uint32_t kFormat = 1, kFormatWithRemainder = 2, kFormatOfPipeline = 3;

  // `state` has `model.state_bytes()`. It views the remainder.
  static Snapshot Of(const Model& model, int64_t position, std::string_view state,
                     const Remainder& remainder);

  // What holds for a snapshot of any model.
  Status Check() const;
  // Whether its sequence would go on under that model as it began.
  bool IsOf(const Model& candidate) const;
  Remainder CopyRemainder() const;
  // The state as it is stored, for a model that it is of.
  Result<std::string> StateFor(const Model& model) const;

  uint32_t format = kFormat;
  std::string_view model;
  int64_t model_version = 0;
  std::string_view model_hash;
  int64_t position = 0;
  std::vector<TensorView> state;
  std::optional<TensorView> remainder;     // Leftover's values.
  std::optional<std::string_view> config;  // The model's. Release 0.1.0 wrote none.
  int64_t frame = 0;                       // The model's, where there is a config.
  int64_t sample_rate = 0, samples = 0;    // As in Leftover.
};

}  // namespace rondo

// What a pipeline of audio has beyond the graph of its step: how the steps' outputs lie in time.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/model/signature.h"

namespace rondo {

struct Pipeline {
  static constexpr int64_t kLowestRate = 8'000, kHighestRate = 48'000;
  static constexpr const char* kInput = "audio";
  static constexpr const char* kRateInput = "sample_rate";

  // Row k of a value is of the input's time from (k * hop - lag) / rate on.
  struct Timing {
    int64_t rate = 0, hop = 1, lag = 0;

    bool operator==(const Timing&) const = default;
  };

  struct Output {
    std::string name;
    bool audio = false;  // Then it has the pipeline's rate, and a sample in each row.
    int64_t width = 1;
    Timing timing;

    bool operator==(const Output&) const = default;
  };

  int64_t RowsInStep(const Output& output) const {
    return frame * output.timing.rate / sample_rate / output.timing.hop;
  }
  // Of an output other than audio, for a recording of so many samples: the rows that reach into it.
  int64_t RowsFor(const Output& output, int64_t samples) const;
  // The steps that give all those, and so many samples of each audio output after its lag.
  int64_t StepsFor(int64_t samples, int64_t audio_samples) const;
  // As PipelineInfo's.
  double DelaySeconds() const;
  // Whether sequences of both can share a message.
  bool IsLaidOutAs(const Pipeline& other) const;

  int64_t sample_rate = 0;
  int64_t frame = 0;  // The samples of a step.
  std::vector<Output> outputs;
  Signature signature;  // As callers see it: that of a whole recording.
};

}  // namespace rondo

// How far a pipeline's sequence has come. It follows from the count of its samples alone, so the
// way in which those were cut into chunks changes nothing.
#pragma once

#include <cstdint>

#include "server/model/pipeline.h"
#include "server/model/resampler.h"

namespace rondo {

// The pipeline outlives it.
class AudioProgress {
 public:
  // Places count from the sequence's start. Silence follows the samples of one that is `flushed`.
  AudioProgress(const Pipeline& pipeline, int64_t rate, int64_t samples, bool flushed = false);

  const Resampler& inward() const { return inward_; }
  const Resampler& outward() const { return outward_; }
  int64_t steps() const { return steps_; }

  // The rows that its caller has had.
  int64_t Given(const Pipeline::Output& output) const;
  // The samples of an audio output that the steps have made, after its lag.
  int64_t Made(const Pipeline::Output& output) const;

  // A remainder holds the input and each audio output from these places on.
  int64_t FirstKeptInput() const { return inward_.FirstInputOf(steps_ * pipeline_.frame); }
  int64_t FirstKept(const Pipeline::Output& output) const;
  // How many values that is.
  int64_t KeptInputs() const { return samples_ - FirstKeptInput(); }
  int64_t Kept(const Pipeline::Output& output) const;
  int64_t KeptValues() const;
  static int64_t MostKeptValues(const Pipeline& pipeline);

 private:
  const Pipeline& pipeline_;
  Resampler inward_, outward_;
  int64_t samples_, steps_;
  bool flushed_;
};

}  // namespace rondo

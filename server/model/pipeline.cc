#include "server/model/pipeline.h"

#include <algorithm>

#include "base/divide.h"
#include "server/model/resampler.h"

namespace rondo {

int64_t Pipeline::RowsFor(const Output& output, int64_t samples) const {
  const auto& [rate, hop, lag] = output.timing;
  if (samples == 0) return 0;
  return DivideUp(Resampler(sample_rate, rate).OutputsWithin(samples) + lag, hop);
}

int64_t Pipeline::StepsFor(int64_t samples, int64_t audio_samples) const {
  int64_t steps = 0;
  if (samples == 0) return steps;
  for (const Output& output : outputs) {
    const int64_t rows =
        output.audio ? audio_samples + output.timing.lag : RowsFor(output, samples);
    steps = std::max(steps, DivideUp(rows, RowsInStep(output)));
  }
  return steps;
}

double Pipeline::DelaySeconds() const {
  const auto seconds = [](int64_t samples, int64_t rate) {
    return static_cast<double>(samples) / static_cast<double>(rate);
  };
  double longest = 0;
  for (const Output& output : outputs)
    longest = std::max(longest, seconds(output.timing.lag, output.timing.rate));
  return seconds(frame, sample_rate) + longest;
}

bool Pipeline::IsLaidOutAs(const Pipeline& other) const {
  return this == &other ||
         (sample_rate == other.sample_rate && frame == other.frame && outputs == other.outputs);
}

}  // namespace rondo

#include "server/model/audio_progress.h"

#include <algorithm>

namespace rondo {

AudioProgress::AudioProgress(const Pipeline& pipeline, int64_t rate, int64_t samples, bool flushed)
    : pipeline_(pipeline),
      inward_(rate, pipeline.sample_rate),
      outward_(pipeline.sample_rate, rate),
      samples_(samples),
      steps_(flushed
                 ? pipeline.StepsFor(inward_.OutputsWithin(samples), outward_.InputsFor(samples))
                 : inward_.CompleteOutputs(samples) / pipeline.frame),
      flushed_(flushed) {}

int64_t AudioProgress::Given(const Pipeline::Output& output) const {
  if (output.audio) return flushed_ ? samples_ : outward_.CompleteOutputs(Made(output));
  return flushed_ ? pipeline_.RowsFor(output, inward_.OutputsWithin(samples_))
                  : steps_ * pipeline_.RowsInStep(output);
}

int64_t AudioProgress::Made(const Pipeline::Output& output) const {
  return std::max<int64_t>(steps_ * pipeline_.frame - output.timing.lag, 0);
}

int64_t AudioProgress::FirstKept(const Pipeline::Output& output) const {
  return outward_.FirstInputOf(Given(output));
}

int64_t AudioProgress::Kept(const Pipeline::Output& output) const {
  return output.audio ? Made(output) - FirstKept(output) : 0;
}

int64_t AudioProgress::KeptValues() const {
  int64_t values = KeptInputs();
  for (const Pipeline::Output& output : pipeline_.outputs) values += Kept(output);
  return values;
}

int64_t AudioProgress::MostKeptValues(const Pipeline& pipeline) {
  const int64_t taps = 2 * Resampler(Pipeline::kHighestRate, Pipeline::kLowestRate).reach();
  return pipeline.frame * Pipeline::kHighestRate / pipeline.sample_rate + 1 +
         (1 + std::ssize(pipeline.outputs)) * taps;
}

}  // namespace rondo

// Changes the rate of audio, by a windowed sinc that is flat up to 90% of the lower rate's Nyquist
// frequency, and 100 dB down from that frequency on.
#pragma once

#include <cstdint>
#include <span>

namespace rondo {

// Output j lies at input j * down / up, so the two signals are aligned. Snapshots of pipelines rely
// on `reach`. Any thread may call it.
class Resampler {
 public:
  Resampler(int64_t from, int64_t to);

  int64_t up() const { return up_; }
  int64_t down() const { return down_; }
  // How many inputs an output reads on each side. Zero for equal rates.
  int64_t reach() const { return reach_; }
  // Of an input that lies distance / up inputs away from the output.
  float Weight(int64_t distance) const;

  // The outputs that lie within so many inputs, and those that no later input changes.
  int64_t OutputsWithin(int64_t inputs) const;
  int64_t CompleteOutputs(int64_t inputs) const;
  // How many inputs complete so many outputs.
  int64_t InputsFor(int64_t outputs) const;
  // The first that an output reads, from zero on.
  int64_t FirstInputOf(int64_t output) const;

  // The spans begin at those places of their signals. Any other input counts as zero. An output has
  // the same bits however the signal is cut.
  void Run(std::span<const float> inputs, int64_t first_input, std::span<float> outputs,
           int64_t first_output) const;

 private:
  void WriteTaps(int64_t phase, std::span<float> taps) const;
  // Those of each phase in turn. Null for unusual rates, since callers can make up any number.
  const float* Table() const;

  int64_t from_, to_, up_, down_, reach_;
};

}  // namespace rondo

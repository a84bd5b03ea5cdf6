// Changes the rate of audio, by a windowed sinc that is flat up to 90% of the lower rate's Nyquist
// frequency, and 100 dB down from that frequency on.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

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
  // Of an input that lies so many inputs away.
  float WeightAt(double distance) const;
  // The taps for outputs that lie 0, 1, ... `phases` parts of the way to the next input.
  std::shared_ptr<const std::vector<float>> Table(int64_t phases) const;

  int64_t up_ = 1, down_ = 1, reach_ = 0;
};

}  // namespace rondo

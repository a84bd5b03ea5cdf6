#include "server/model/resampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <mutex>
#include <numbers>
#include <numeric>
#include <utility>
#include <vector>

namespace rondo {
namespace {

// The filter, in samples of the lower rate, by Kaiser's formulas.
constexpr int64_t kHalfLength = 64, kPointsPerSample = 2048;
constexpr double kCutoff = 0.95, kBeta = 10.06;
constexpr int64_t kLanes = 16;  // The taps are a multiple of it.
constexpr auto kUsualRates =
    std::to_array<int64_t>({8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000});

double BesselI0(double x) {
  double sum = 1, term = 1;
  for (int k = 1; term > 1e-12 * sum; ++k) sum += term *= x * x / (4.0 * k * k);
  return sum;
}

// One half, finely enough to be interpolated.
const std::vector<float>& Filter() {
  static const std::vector<float> filter = [] {
    std::vector<float> half(kHalfLength * kPointsPerSample + 1);
    const double peak = BesselI0(kBeta);
    half[0] = static_cast<float>(kCutoff);
    for (size_t point = 1; point + 1 < half.size(); ++point) {
      const double at = static_cast<double>(point) / kPointsPerSample, part = at / kHalfLength;
      const double angle = std::numbers::pi * at;
      half[point] = static_cast<float>(std::sin(kCutoff * angle) / angle *
                                       BesselI0(kBeta * std::sqrt(1 - part * part)) / peak);
    }
    return half;
  }();
  return filter;
}

// (count * factor + extra) / divisor, of numbers from zero on, with no overflow on the way.
int64_t Scale(int64_t count, int64_t factor, int64_t divisor, int64_t extra = 0) {
  return count / divisor * factor + (count % divisor * factor + extra) / divisor;
}

float Dot(const float* a, const float* b, int64_t count) {
  std::array<float, kLanes> sums{};
  for (int64_t first = 0; first < count; first += kLanes) {
#pragma GCC unroll 16
    for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += a[first + lane] * b[first + lane];
  }
  return std::reduce(sums.begin(), sums.end());
}

// Fills `to` with the values from the place `first` on, and with zeros where there are none.
void CopyPadded(std::span<const float> from, int64_t first, std::span<float> to) {
  const int64_t begin = std::clamp<int64_t>(-first, 0, std::ssize(to));
  const int64_t end = std::clamp(std::ssize(from) - first, begin, std::ssize(to));
  std::fill(to.begin(), to.begin() + begin, 0.0F);
  if (end > begin) std::copy_n(from.begin() + (first + begin), end - begin, to.begin() + begin);
  std::fill(to.begin() + end, to.end(), 0.0F);
}

}  // namespace

Resampler::Resampler(int64_t from, int64_t to) : from_(from), to_(to), up_(1), down_(1), reach_(0) {
  if (from == to) return;
  const int64_t common = std::gcd(from, to), lower = std::min(from, to), unit = kLanes / 2;
  up_ = to / common;
  down_ = from / common;
  reach_ = Scale(kHalfLength / unit, from, lower, lower - 1) * unit;
}

float Resampler::Weight(int64_t distance) const {
  const std::vector<float>& filter = Filter();
  const auto period = static_cast<double>(std::max(up_, down_));
  const double place = static_cast<double>(std::abs(distance) * kPointsPerSample) / period;
  const auto point = static_cast<size_t>(place);
  if (point + 1 >= filter.size()) return 0;
  const double value =
      filter[point] + (place - static_cast<double>(point)) * (filter[point + 1] - filter[point]);
  return static_cast<float>(value * static_cast<double>(up_) / period);
}

int64_t Resampler::OutputsWithin(int64_t inputs) const {
  return Scale(inputs, up_, down_, down_ - 1);
}

int64_t Resampler::CompleteOutputs(int64_t inputs) const {
  return OutputsWithin(std::max<int64_t>(inputs - reach_, 0));
}

int64_t Resampler::InputsFor(int64_t outputs) const {
  return outputs == 0 ? 0 : Scale(outputs - 1, down_, up_) + reach_ + 1;
}

int64_t Resampler::FirstInputOf(int64_t output) const {
  return reach_ == 0 ? output : std::max<int64_t>(Scale(output, down_, up_) - reach_ + 1, 0);
}

void Resampler::WriteTaps(int64_t phase, std::span<float> taps) const {
  for (int64_t tap = 0; tap < 2 * reach_; ++tap)
    taps[tap] = Weight((reach_ - 1 - tap) * up_ + phase);
}

const float* Resampler::Table() const {
  if (!std::ranges::contains(kUsualRates, from_) || !std::ranges::contains(kUsualRates, to_))
    return nullptr;
  static std::mutex mutex;
  static std::map<std::pair<int64_t, int64_t>, std::vector<float>> tables;
  const std::scoped_lock lock(mutex);
  std::vector<float>& table = tables[{up_, down_}];
  if (table.empty()) {
    table.resize(up_ * 2 * reach_);
    for (int64_t phase = 0; phase < up_; ++phase)
      WriteTaps(phase, std::span(table).subspan(phase * 2 * reach_));
  }
  return table.data();
}

void Resampler::Run(std::span<const float> inputs, int64_t first_input, std::span<float> outputs,
                    int64_t first_output) const {
  if (reach_ == 0) return CopyPadded(inputs, first_output - first_input, outputs);
  if (outputs.empty()) return;
  const int64_t taps = 2 * reach_, stride = down_ / up_, turn = down_ % up_;
  const float* const table = Table();
  std::vector<float> own_taps(table == nullptr ? taps : 0), padded;
  int64_t first = Scale(first_output, down_, up_) - reach_ + 1 - first_input;
  int64_t phase = first_output % up_ * down_ % up_;
  for (float& output : outputs) {
    const bool inside = first >= 0 && first + taps <= std::ssize(inputs);
    if (!inside) {
      padded.resize(taps);
      CopyPadded(inputs, first, padded);
    }
    if (table == nullptr) WriteTaps(phase, own_taps);
    output = Dot(inside ? &inputs[first] : padded.data(),
                 table == nullptr ? own_taps.data() : table + phase * taps, taps);
    first += stride;
    phase += turn;
    if (phase < up_) continue;
    phase -= up_;
    ++first;
  }
}

}  // namespace rondo

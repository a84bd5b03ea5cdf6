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
// Rates that would need a larger table interpolate between so many phases for each of its samples.
constexpr int64_t kMostExactTable = 1 << 18, kPhasesPerSample = 1024;
constexpr size_t kMostTables = 64;  // Callers can make up any number of rates.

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

Resampler::Resampler(int64_t from, int64_t to) {
  if (from == to) return;
  const int64_t common = std::gcd(from, to), lower = std::min(from, to), unit = kLanes / 2;
  up_ = to / common;
  down_ = from / common;
  reach_ = Scale(kHalfLength / unit, from, lower, lower - 1) * unit;
}

float Resampler::Weight(int64_t distance) const {
  return WeightAt(static_cast<double>(distance) / static_cast<double>(up_));
}

float Resampler::WeightAt(double distance) const {
  const std::vector<float>& filter = Filter();
  const double scale = static_cast<double>(up_) / static_cast<double>(std::max(up_, down_));
  const double place = std::abs(distance) * scale * kPointsPerSample;
  const auto point = static_cast<size_t>(place);
  if (point + 1 >= filter.size()) return 0;
  const double part = place - static_cast<double>(point);
  return static_cast<float>(scale * (filter[point] + part * (filter[point + 1] - filter[point])));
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

std::shared_ptr<const std::vector<float>> Resampler::Table(int64_t phases) const {
  static std::mutex mutex;
  static std::map<std::pair<int64_t, int64_t>, std::shared_ptr<const std::vector<float>>> tables;
  std::unique_lock lock(mutex);
  if (const auto found = tables.find({up_, down_}); found != tables.end()) return found->second;
  lock.unlock();
  auto table = std::make_shared<std::vector<float>>();
  table->reserve((phases + 1) * 2 * reach_);
  for (int64_t phase = 0; phase <= phases; ++phase) {
    const double part = static_cast<double>(phase) / static_cast<double>(phases);
    for (int64_t before = reach_ - 1; before >= -reach_; --before)
      table->push_back(WeightAt(static_cast<double>(before) + part));
  }
  lock.lock();
  if (tables.size() >= kMostTables) tables.clear();
  return tables[{up_, down_}] = std::move(table);
}

void Resampler::Run(std::span<const float> inputs, int64_t first_input, std::span<float> outputs,
                    int64_t first_output) const {
  if (reach_ == 0) return CopyPadded(inputs, first_output - first_input, outputs);
  if (outputs.empty()) return;
  const int64_t taps = 2 * reach_, stride = down_ / up_, turn = down_ % up_;
  const bool exact = up_ * taps <= kMostExactTable;
  const int64_t phases = exact ? up_ : kPhasesPerSample * kHalfLength / reach_ + 1;
  const std::shared_ptr<const std::vector<float>> table = Table(phases);
  std::vector<float> padded;
  int64_t first = Scale(first_output, down_, up_) - reach_ + 1 - first_input;
  int64_t phase = first_output % up_ * down_ % up_;
  for (float& output : outputs) {
    const bool inside = first >= 0 && first + taps <= std::ssize(inputs);
    if (!inside) {
      padded.resize(taps);
      CopyPadded(inputs, first, padded);
    }
    const float* const window = inside ? &inputs[first] : padded.data();
    const float* const own = &(*table)[(exact ? phase : phase * phases / up_) * taps];
    output = Dot(window, own, taps);
    if (!exact) {
      const float part = static_cast<float>(phase * phases % up_) / static_cast<float>(up_);
      output += part * (Dot(window, own + taps, taps) - output);
    }
    first += stride;
    phase += turn;
    if (phase < up_) continue;
    phase -= up_;
    ++first;
  }
}

}  // namespace rondo

// Percentiles of many measurements, in constant memory.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace rondo::load {

// Values from 1e-7 to 1e7, each rounded up by less than half a percent.
class Histogram {
 public:
  void Add(double value) {
    const double bucket = std::ceil(std::log(std::max(value, kLeast) / kLeast) * kPerFactorE);
    ++counts_[static_cast<size_t>(std::min<double>(bucket, kBuckets - 1))];
    ++count_;
    sum_ += value;
    largest_ = std::max(largest_, value);
  }

  void Add(const Histogram& other) {
    for (int bucket = 0; bucket < kBuckets; ++bucket) counts_[bucket] += other.counts_[bucket];
    count_ += other.count_;
    sum_ += other.sum_;
    largest_ = std::max(largest_, other.largest_);
  }

  int64_t count() const { return count_; }
  double sum() const { return sum_; }

  // The least value that this share of all is not above. Zero where there are none.
  double Quantile(double share) const {
    auto rest = static_cast<int64_t>(std::ceil(share * static_cast<double>(count_)));
    int bucket = 0;
    while ((rest -= counts_[bucket]) > 0) ++bucket;
    return std::min(kLeast * std::exp(bucket / kPerFactorE), largest_);
  }

 private:
  static constexpr double kLeast = 1e-7;
  static constexpr double kPerFactorE = 256;
  static constexpr int kBuckets = 8256;

  std::vector<int64_t> counts_ = std::vector<int64_t>(kBuckets);
  int64_t count_ = 0;
  double sum_ = 0, largest_ = 0;
};

}  // namespace rondo::load

// The counters and histograms of one model, or of one of its versions.
#pragma once

#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/shard.h"
#include "server/telemetry/metrics.h"

namespace rondo {

// By name.
using Families = std::map<std::string_view, prometheus::MetricFamily>;

// Any thread may call it.
class ErrorSeries {
 public:
  void CountCall(Method method, Code code);
  void CountSequence(Code code);

  uint64_t CallsOf(Method method) const;
  void Collect(const std::string& model, Families& families) const;
  void CollectOfVersion(const std::string& model, int64_t version, Families& families) const;

 private:
  mutable std::mutex mutex_;  // Guards the two below.
  std::map<std::pair<Method, Code>, uint64_t> calls_;
  std::map<Code, uint64_t> sequences_;
};

// A histogram of seconds. Not thread-safe.
class Latencies {
 public:
  static constexpr std::array kBounds = {
      10e-6, 25e-6, 50e-6, 100e-6, 175e-6, 250e-6, 375e-6, 500e-6, 750e-6, 1e-3, 1.5e-3, 2.5e-3,
      5e-3,  10e-3, 25e-3, 50e-3,  0.1,    0.25,   0.5,    1.0,    2.5,    5.0,  10.0,   30.0};

  void Observe(double seconds);
  void Add(const Latencies& other);

  uint64_t count() const;
  double sum() const { return sum_; }
  std::span<const uint64_t> counts() const { return counts_; }
  prometheus::ClientMetric Collect() const;

 private:
  double sum_ = 0;
  std::array<uint64_t, kBounds.size() + 1> counts_{};
};

// What each request adds to. Not thread-safe.
struct RequestCounts {
  struct Durations {
    void Observe(const Metrics::Latency& latency);

    Latencies request, queue, compute;
  };

  void Add(const RequestCounts& other);
  void Collect(const std::string& model, Families& families) const;
  void CollectOfVersion(const std::string& model, int64_t version, Families& families) const;

  uint64_t chunks = 0, opened = 0, imported = 0, forked = 0, expired = 0, infer_batches = 0;
  std::array<Durations, 5> methods;
};

// Any thread may use it, but no other while one adds a device.
struct ModelSeries {
  void AddDevice(const std::string& device);
  // Without the shards.
  void Collect(const std::string& model, Families& families) const;

  // Each is made on its first use, and is guarded by the lock that Metrics has for its shard.
  std::array<std::unique_ptr<RequestCounts>, kShards> shards;
  std::map<std::string, prometheus::Histogram, std::less<>> batch_sizes;  // By device.
  ErrorSeries errors;
};

}  // namespace rondo

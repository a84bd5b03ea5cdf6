// The counters and histograms that have one model's name as a label.
#pragma once

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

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

 private:
  mutable std::mutex mutex_;  // Guards the two below.
  std::map<std::pair<Method, Code>, uint64_t> calls_;
  std::map<Code, uint64_t> sequences_;
};

// Any thread may use it, but no other while one adds a device.
struct ModelSeries {
  struct Durations {
    Durations();

    prometheus::Histogram request, queue, compute;
  };

  void AddDevice(const std::string& device);
  // Without the errors.
  void Collect(const std::string& model, Families& families) const;

  std::array<Durations, 5> methods;
  prometheus::Counter chunks, opened, imported, forked, expired;
  std::map<std::string, prometheus::Histogram, std::less<>> batch_sizes;  // By device.
  std::atomic<uint64_t> infer_batches = 0;
  ErrorSeries errors;
};

}  // namespace rondo

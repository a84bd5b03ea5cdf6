// Says where a request's time went: in a trace where it is sampled, and in the log where it is
// slow.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "server/telemetry/tracing/sampler.h"
#include "server/telemetry/tracing/slow_log.h"
#include "server/telemetry/tracing/trace_queue.h"

namespace prometheus {
class Collectable;
}  // namespace prometheus

namespace rondo {

// It hears of a request only once that has its reply. Any thread may call it.
class RequestTracer {
 public:
  using Seconds = RequestRecord::Seconds;

  struct Options {
    Sampler::Options sampling;
    Seconds slow{1};  // Zero where no request is.
  };

  // What is known at no cost.
  struct Request {
    std::span<const TraceParent> parents;
    uint64_t stream = 0;  // As for the sampler.
    Seconds duration{};
    bool failed = false;
  };

  // Without `send`, it only logs.
  RequestTracer(const Options& options, ExportSpans send);

  // Whether Note may do anything for a request that took so long.
  bool Wants(Seconds duration) const { return duration >= shortest_wanted_; }
  // It calls `describe` once at most.
  void Note(const Request& request, const std::function<RequestRecord()>& describe);

  // The counts of spans, for Prometheus.
  const std::shared_ptr<prometheus::Collectable>& metrics() const { return metrics_; }

 private:
  const Seconds slow_, shortest_wanted_;
  Sampler sampler_;
  SlowLogLimit log_limit_;
  std::optional<TraceQueue> queue_;
  std::shared_ptr<prometheus::Collectable> metrics_;
};

}  // namespace rondo

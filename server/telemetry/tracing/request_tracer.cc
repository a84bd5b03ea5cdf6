#include "server/telemetry/tracing/request_tracer.h"

#include <prometheus/collectable.h>
#include <prometheus/metric_family.h>
#include <spdlog/spdlog.h>

#include <utility>
#include <vector>

namespace rondo {
namespace {

class SpanCounts : public prometheus::Collectable {
 public:
  // The queue is null without tracing.
  explicit SpanCounts(const TraceQueue* queue) : queue_(queue) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const auto count = [&](const char* result, int64_t (TraceQueue::*read)() const) {
      const int64_t spans = queue_ != nullptr ? (queue_->*read)() : 0;
      return prometheus::ClientMetric{{{"result", result}}, {static_cast<double>(spans)}};
    };
    return {{"rondo_spans_total",
             "Sampled spans, by whether the collector has taken them.",
             prometheus::MetricType::Counter,
             {count("exported", &TraceQueue::exported_spans),
              count("dropped", &TraceQueue::dropped_spans)}}};
  }

 private:
  const TraceQueue* queue_;
};

}  // namespace

RequestTracer::RequestTracer(const Options& options, ExportSpans send)
    : slow_(options.slow > Seconds() ? options.slow : Seconds::max()),
      shortest_wanted_(send ? Seconds() : slow_),
      sampler_(options.sampling) {
  if (send) queue_.emplace(std::move(send), TraceQueue::Options());
  metrics_ = std::make_shared<SpanCounts>(queue_ ? &*queue_ : nullptr);
}

void RequestTracer::Note(const Request& request, const std::function<RequestRecord()>& describe) {
  const bool slow = request.duration >= slow_;
  std::vector<TraceParent> chosen;
  if (queue_) chosen = sampler_.Choose({request.parents, request.stream, slow || request.failed});
  const std::optional<int64_t> left_out =
      slow ? log_limit_.TakeLine(std::chrono::steady_clock::now()) : std::nullopt;
  if (chosen.empty() && !left_out) return;
  const auto record = std::make_shared<const RequestRecord>(describe());
  for (const TraceParent& parent : chosen) {
    if (queue_) queue_->Push({parent, record});
  }
  if (!left_out) return;
  const std::span<const TraceParent> known = chosen.empty() ? request.parents : chosen;
  spdlog::warn("{}",
               DescribeSlowRequest(*record, known.empty() ? nullptr : known.data(), *left_out));
}

}  // namespace rondo

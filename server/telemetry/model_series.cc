#include "server/telemetry/model_series.h"

#include <vector>

namespace rondo {
namespace {

using Buckets = prometheus::Histogram::BucketBoundaries;
using Labels = std::vector<prometheus::ClientMetric::Label>;
using prometheus::MetricType;

struct Description {
  const char *name, *help;
  MetricType type = MetricType::Counter;
};

constexpr Description kRequest{"rondo_request_duration_seconds",
                               "Time from a request's arrival to its successful reply.",
                               MetricType::Histogram};
constexpr Description kChunk{"rondo_chunk_duration_seconds",
                             "Time from the arrival of a stream's message of chunks to its reply.",
                             MetricType::Histogram};
constexpr Description kQueue{"rondo_queue_duration_seconds",
                             "Time that a request waited for its batch to begin.",
                             MetricType::Histogram};
constexpr Description kCompute{"rondo_compute_duration_seconds",
                               "Time that a request's batch took, copies included.",
                               MetricType::Histogram};
constexpr Description kBatchSize{"rondo_batch_size", "Sequences in a batch.",
                                 MetricType::Histogram};
constexpr Description kErrors{
    "rondo_request_errors_total",
    "Calls, and whole messages of streams, that failed, by gRPC status code."};
constexpr Description kSequenceErrors{
    "rondo_sequence_errors_total", "Errors of single sequences in streams, by gRPC status code."};
constexpr Description kChunks{"rondo_chunks_total", "Chunks that have run."};
constexpr Description kOpened{"rondo_sequences_opened_total",
                              "Sequences that began: new, resumed from a snapshot, or as a fork."};
constexpr Description kExpired{"rondo_sequences_expired_total",
                               "Sequences that were idle for too long."};

Buckets LatencyBuckets() {
  return {10e-6, 25e-6, 50e-6, 100e-6, 175e-6, 250e-6, 375e-6, 500e-6, 750e-6, 1e-3, 1.5e-3, 2.5e-3,
          5e-3,  10e-3, 25e-3, 50e-3,  0.1,    0.25,   0.5,    1,      2.5,    5,    10,     30};
}

std::string NameOf(Method method) {
  return std::array{"Forward", "Backward", "Stream", "Step", "Infer"}[std::to_underlying(method)];
}

void Add(Families& families, const Description& to, Labels labels,
         prometheus::ClientMetric metric) {
  prometheus::MetricFamily& family = families[to.name];
  if (family.name.empty()) family = {to.name, to.help, to.type};
  metric.label = std::move(labels);
  family.metric.push_back(std::move(metric));
}

prometheus::ClientMetric CounterOf(uint64_t count) {
  return {.counter = {static_cast<double>(count)}};
}

}  // namespace

void ErrorSeries::CountCall(Method method, Code code) {
  const std::scoped_lock lock(mutex_);
  ++calls_[{method, code}];
}

void ErrorSeries::CountSequence(Code code) {
  const std::scoped_lock lock(mutex_);
  ++sequences_[code];
}

uint64_t ErrorSeries::CallsOf(Method method) const {
  const std::scoped_lock lock(mutex_);
  uint64_t total = 0;
  for (const auto& [kind, count] : calls_) total += kind.first == method ? count : 0;
  return total;
}

void ErrorSeries::Collect(const std::string& model, Families& families) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [kind, count] : calls_) {
    const auto [method, code] = kind;
    Add(families, kErrors,
        {{"code", std::string(Name(code))}, {"method", NameOf(method)}, {"model", model}},
        CounterOf(count));
  }
  for (const auto& [code, count] : sequences_) {
    Add(families, kSequenceErrors, {{"code", std::string(Name(code))}, {"model", model}},
        CounterOf(count));
  }
}

ModelSeries::Durations::Durations()
    : request(LatencyBuckets()), queue(LatencyBuckets()), compute(LatencyBuckets()) {}

void ModelSeries::AddDevice(const std::string& device) {
  batch_sizes.try_emplace(device, Buckets{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096});
}

void ModelSeries::Collect(const std::string& model, Families& families) const {
  const Labels of_model = {{"model", model}};
  for (const Method method :
       {Method::kForward, Method::kBackward, Method::kStream, Method::kStep, Method::kInfer}) {
    const Durations& durations = methods[std::to_underlying(method)];
    const Labels labels = {{"method", NameOf(method)}, {"model", model}};
    const bool streams = method == Method::kStream;
    Add(families, streams ? kChunk : kRequest, streams ? of_model : labels,
        durations.request.Collect());
    Add(families, kQueue, labels, durations.queue.Collect());
    Add(families, kCompute, labels, durations.compute.Collect());
  }
  Add(families, kChunks, of_model, chunks.Collect());
  Add(families, kOpened, {{"model", model}, {"origin", "new"}}, opened.Collect());
  Add(families, kOpened, {{"model", model}, {"origin", "snapshot"}}, imported.Collect());
  Add(families, kOpened, {{"model", model}, {"origin", "fork"}}, forked.Collect());
  Add(families, kExpired, of_model, expired.Collect());
  for (const auto& [device, sizes] : batch_sizes)
    Add(families, kBatchSize, {{"device", device}, {"model", model}}, sizes.Collect());
}

}  // namespace rondo

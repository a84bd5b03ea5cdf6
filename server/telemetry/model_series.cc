#include "server/telemetry/model_series.h"

#include <algorithm>
#include <limits>
#include <ranges>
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

constexpr Description kVersionRequest{
    "rondo_version_request_duration_seconds",
    "Time until one version had answered a call, or its chunks of a stream's message.",
    MetricType::Histogram};
constexpr Description kVersionCompute{"rondo_version_compute_duration_seconds",
                                      "Time that a request's batch took on one version.",
                                      MetricType::Histogram};
constexpr Description kVersionRequests{"rondo_version_requests_total",
                                       "Calls, and chunks of streams, that one version has run."};
constexpr Description kVersionErrors{
    "rondo_version_errors_total",
    "Calls, and sequences in streams' messages, that failed on one version, by gRPC status code."};

std::string NameOf(Method method) {
  return std::array{"Forward", "Backward", "Stream", "Step", "Infer"}[std::to_underlying(method)];
}

Labels LabelsOf(Method method, const std::string& model, int64_t version) {
  return {{"method", NameOf(method)}, {"model", model}, {"version", std::to_string(version)}};
}

void AddTo(Families& families, const Description& to, Labels labels,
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
    AddTo(families, kErrors,
          {{"code", std::string(Name(code))}, {"method", NameOf(method)}, {"model", model}},
          CounterOf(count));
  }
  for (const auto& [code, count] : sequences_) {
    AddTo(families, kSequenceErrors, {{"code", std::string(Name(code))}, {"model", model}},
          CounterOf(count));
  }
}

void ErrorSeries::CollectOfVersion(const std::string& model, int64_t version,
                                   Families& families) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [kind, count] : calls_) {
    Labels labels = LabelsOf(kind.first, model, version);
    labels.insert(labels.begin(), {"code", std::string(Name(kind.second))});
    AddTo(families, kVersionErrors, std::move(labels), CounterOf(count));
  }
}

void Latencies::Observe(double seconds) {
  sum_ += seconds;
  ++counts_[std::ranges::lower_bound(kBounds, seconds) - kBounds.begin()];
}

void Latencies::Add(const Latencies& other) {
  sum_ += other.sum_;
  for (auto [own, added] : std::views::zip(counts_, other.counts_)) own += added;
}

uint64_t Latencies::count() const {
  return std::ranges::fold_left(counts_, uint64_t{0}, std::plus());
}

prometheus::ClientMetric Latencies::Collect() const {
  prometheus::ClientMetric metric{.histogram = {.sample_sum = sum_}};
  for (size_t index = 0; index < counts_.size(); ++index) {
    metric.histogram.bucket.push_back(
        {metric.histogram.sample_count += counts_[index],
         index < kBounds.size() ? kBounds[index] : std::numeric_limits<double>::infinity()});
  }
  return metric;
}

void RequestCounts::Durations::Observe(const Metrics::Latency& latency) {
  request.Observe(latency.request);
  queue.Observe(latency.queue);
  compute.Observe(latency.compute);
}

void RequestCounts::Add(const RequestCounts& other) {
  using Of = RequestCounts;
  for (const auto count :
       {&Of::chunks, &Of::opened, &Of::imported, &Of::forked, &Of::expired, &Of::infer_batches}) {
    this->*count += other.*count;
  }
  for (auto [own, added] : std::views::zip(methods, other.methods)) {
    own.request.Add(added.request);
    own.queue.Add(added.queue);
    own.compute.Add(added.compute);
  }
}

void RequestCounts::Collect(const std::string& model, Families& families) const {
  const Labels of_model = {{"model", model}};
  for (const Method method :
       {Method::kForward, Method::kBackward, Method::kStream, Method::kStep, Method::kInfer}) {
    const Durations& durations = methods[std::to_underlying(method)];
    const Labels labels = {{"method", NameOf(method)}, {"model", model}};
    const bool streams = method == Method::kStream;
    AddTo(families, streams ? kChunk : kRequest, streams ? of_model : labels,
          durations.request.Collect());
    AddTo(families, kQueue, labels, durations.queue.Collect());
    AddTo(families, kCompute, labels, durations.compute.Collect());
  }
  AddTo(families, kChunks, of_model, CounterOf(chunks));
  AddTo(families, kOpened, {{"model", model}, {"origin", "new"}}, CounterOf(opened));
  AddTo(families, kOpened, {{"model", model}, {"origin", "snapshot"}}, CounterOf(imported));
  AddTo(families, kOpened, {{"model", model}, {"origin", "fork"}}, CounterOf(forked));
  AddTo(families, kExpired, of_model, CounterOf(expired));
}

// A trainer has weights of its own, so its steps are no version's.
void RequestCounts::CollectOfVersion(const std::string& model, int64_t version,
                                     Families& families) const {
  for (const Method method :
       {Method::kForward, Method::kBackward, Method::kStream, Method::kInfer}) {
    const Durations& durations = methods[std::to_underlying(method)];
    const Labels labels = LabelsOf(method, model, version);
    AddTo(families, kVersionRequest, labels, durations.request.Collect());
    AddTo(families, kVersionCompute, labels, durations.compute.Collect());
    AddTo(families, kVersionRequests, labels,
          CounterOf(method == Method::kStream ? chunks : durations.request.count()));
  }
}

void ModelSeries::AddDevice(const std::string& device) {
  batch_sizes.try_emplace(
      device, Buckets{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384});
}

void ModelSeries::Collect(const std::string& model, Families& families) const {
  errors.Collect(model, families);
  for (const auto& [device, sizes] : batch_sizes)
    AddTo(families, kBatchSize, {{"device", device}, {"model", model}}, sizes.Collect());
}

}  // namespace rondo

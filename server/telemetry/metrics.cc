#include "server/telemetry/metrics.h"

#include <prometheus/metric_family.h>

#include <algorithm>
#include <exception>
#include <mutex>
#include <utility>

#include "base/text.h"
#include "base/version.h"

namespace rondo {
namespace {

using Buckets = prometheus::Histogram::BucketBoundaries;

Buckets LatencyBuckets() {
  return {10e-6, 25e-6, 50e-6, 100e-6, 175e-6, 250e-6, 375e-6, 500e-6, 750e-6, 1e-3, 1.5e-3, 2.5e-3,
          5e-3,  10e-3, 25e-3, 50e-3,  0.1,    0.25,   0.5,    1,      2.5,    5,    10,     30};
}

Buckets BatchBuckets() { return {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096}; }

std::string NameOf(Method method) {
  return std::array{"Forward", "Backward", "Stream", "Step", "Infer"}[std::to_underlying(method)];
}

auto& AddCounters(prometheus::Registry& registry, const std::string& name,
                  const std::string& help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

auto& AddHistograms(prometheus::Registry& registry, const std::string& name,
                    const std::string& help) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
}

// A gauge for each item of a map, whose key is the label's value. `label` may be empty.
prometheus::MetricFamily GaugesOf(const std::string& name, const std::string& help,
                                  const std::string& label, const auto& items, const auto& value) {
  prometheus::MetricFamily family{name, help, prometheus::MetricType::Gauge};
  for (const auto& [key, item] : items) {
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    if (!label.empty()) metric.label = {{label, key}};
    metric.gauge.value = static_cast<double>(std::invoke(value, item));
  }
  return family;
}

}  // namespace

class Metrics::Gauges : public prometheus::Collectable {
 public:
  explicit Gauges(std::function<Levels()> read) : read_(std::move(read)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    using Counts = std::map<std::string, int64_t>;
    using Device = Levels::Device;
    const Levels now = read_();
    const std::identity same;
    const auto plain = [&](const char* name, const char* help, int64_t value) {
      return GaugesOf(name, help, "", Counts{{"", value}}, same);
    };
    return {
        GaugesOf("rondo_device_memory_used_bytes",
                 "Memory that holds weights, states and running work.", "device", now.devices,
                 &Device::used_bytes),
        GaugesOf("rondo_device_memory_reserved_bytes",
                 "Memory taken from the device: what is used, and what is kept for reuse.",
                 "device", now.devices, &Device::reserved_bytes),
        GaugesOf("rondo_slots_used", "Live sequences on a device.", "device", now.devices,
                 &Device::used_slots),
        GaugesOf("rondo_slots", "The most live sequences that a device takes.", "device",
                 now.devices, &Device::slots),
        GaugesOf("rondo_sequences", "Live sequences of a model, on any version.", "model",
                 now.sequences, same),
        plain("rondo_streams", "Stream calls that are open.", now.streams),
        plain("rondo_tapes", "Forward passes that are kept for a Backward.", now.tapes),
        plain("rondo_tape_bytes", "Memory that the tapes hold.", now.tape_bytes),
        plain("rondo_trainers", "Trainers that exist.", now.trainers),
        GaugesOf("rondo_models", "Models found, by whether they are served or refused.", "state",
                 Counts{{"served", now.served_models}, {"refused", now.refused_models}}, same)};
  }

 private:
  std::function<Levels()> read_;
};

Metrics::Metrics()
    : registry_(std::make_shared<prometheus::Registry>()),
      request_(AddHistograms(*registry_, "rondo_request_duration_seconds",
                             "Time from a request's arrival to its successful reply.")),
      chunk_(AddHistograms(*registry_, "rondo_chunk_duration_seconds",
                           "Time from the arrival of a stream's message of chunks to its reply.")),
      queue_(AddHistograms(*registry_, "rondo_queue_duration_seconds",
                           "Time that a request waited for its batch to begin.")),
      compute_(AddHistograms(*registry_, "rondo_compute_duration_seconds",
                             "Time that a request's batch took, copies included.")),
      batch_size_(AddHistograms(*registry_, "rondo_batch_size", "Sequences in a batch.")),
      errors_(
          AddCounters(*registry_, "rondo_request_errors_total",
                      "Calls, and whole messages of streams, that failed, by gRPC status code.")),
      sequence_errors_(AddCounters(*registry_, "rondo_sequence_errors_total",
                                   "Errors of single sequences in streams, by gRPC status code.")),
      chunks_(AddCounters(*registry_, "rondo_chunks_total", "Chunks that have run.")),
      opened_(AddCounters(*registry_, "rondo_sequences_opened_total",
                          "Sequences that began: new, resumed from a snapshot, or as a fork.")),
      expired_(AddCounters(*registry_, "rondo_sequences_expired_total",
                           "Sequences that were idle for too long.")),
      loads_(AddCounters(
          *registry_, "rondo_model_loads_total",
          "Readings of a model's files, by whether the newest were served or refused.")) {
  prometheus::BuildGauge()
      .Name("rondo_build_info")
      .Help("The server's version and variant.")
      .Register(*registry_)
      .Add({{"version", std::string(kVersion)}, {"variant", std::string(Variant())}})
      .Set(1);
  for (const char* result : {"served", "refused"}) loads_.Add({{"result", result}});
}

void Metrics::AddModel(const std::string& model, const std::vector<std::string>& devices) {
  const std::scoped_lock lock(mutex_);
  PerModel& own = models_[model];
  const prometheus::Labels of_model = {{"model", model}};
  for (const Method method :
       {Method::kForward, Method::kBackward, Method::kStream, Method::kStep, Method::kInfer}) {
    const prometheus::Labels labels = {{"model", model}, {"method", NameOf(method)}};
    own.methods[std::to_underlying(method)] = {
        method == Method::kStream ? &chunk_.Add(of_model, LatencyBuckets())
                                  : &request_.Add(labels, LatencyBuckets()),
        &queue_.Add(labels, LatencyBuckets()), &compute_.Add(labels, LatencyBuckets())};
  }
  own.chunks = &chunks_.Add(of_model);
  own.opened = &opened_.Add({{"model", model}, {"origin", "new"}});
  own.imported = &opened_.Add({{"model", model}, {"origin", "snapshot"}});
  own.forked = &opened_.Add({{"model", model}, {"origin", "fork"}});
  own.expired = &expired_.Add(of_model);
  for (const std::string& device : devices) {
    own.batch_sizes[device] =
        &batch_size_.Add({{"model", model}, {"device", device}}, BatchBuckets());
  }
}

void Metrics::With(std::string_view model, const auto& record) const {
  const std::shared_lock lock(mutex_);
  if (const auto found = models_.find(model); found != models_.end()) record(found->second);
}

std::string Metrics::LabelOf(std::string_view model) const {
  std::string label;
  With(model, [&](const PerModel&) { label = model; });
  return label;
}

void Metrics::RecordLoad(bool served) {
  loads_.Add({{"result", served ? "served" : "refused"}}).Increment();
}

void Metrics::RecordReply(std::string_view model, Method method, const Latency& latency) {
  With(model, [&](const PerModel& own) {
    const Durations& durations = own.methods[std::to_underlying(method)];
    durations.request->Observe(latency.request);
    durations.queue->Observe(latency.queue);
    durations.compute->Observe(latency.compute);
  });
}

void Metrics::RecordStreamMessage(std::string_view model, const MessageStats& stats) {
  if (stats.chunks > 0) RecordReply(model, Method::kStream, stats.latency);
  With(model, [&](const PerModel& own) {
    for (const auto& [counter, count] : {std::pair(own.chunks, stats.chunks),
                                         {own.opened, stats.opened},
                                         {own.imported, stats.imported},
                                         {own.forked, stats.forked}}) {
      if (count > 0) counter->Increment(static_cast<double>(count));
    }
  });
}

void Metrics::RecordExpiries(std::string_view model, int64_t count) {
  With(model, [&](const PerModel& own) { own.expired->Increment(static_cast<double>(count)); });
}

void Metrics::RecordError(std::string_view model, Method method, Code code) {
  errors_
      .Add({{"model", LabelOf(model)},
            {"method", NameOf(method)},
            {"code", std::string(Name(code))}})
      .Increment();
}

void Metrics::RecordSequenceError(std::string_view model, Code code) {
  sequence_errors_.Add({{"model", LabelOf(model)}, {"code", std::string(Name(code))}}).Increment();
}

void Metrics::RecordBatch(std::string_view model, std::string_view device, int64_t sequences) {
  With(model, [&](const PerModel& own) {
    const auto found = own.batch_sizes.find(device);  // A trainer may be on another.
    if (found != own.batch_sizes.end()) found->second->Observe(static_cast<double>(sequences));
  });
}

Metrics::Totals Metrics::TotalsOf(std::string_view model, Method method) const {
  Totals totals;
  With(model, [&](const PerModel& own) {
    const Durations& durations = own.methods[std::to_underlying(method)];
    const auto read = [](const prometheus::Histogram* of) { return of->Collect().histogram; };
    const auto requests = read(durations.request);
    totals.replies = requests.sample_count;
    totals.seconds = {requests.sample_sum, read(durations.queue).sample_sum,
                      read(durations.compute).sample_sum};
    for (const auto& [device, sizes] : own.batch_sizes) totals.batches += read(sizes).sample_count;
  });
  for (const prometheus::MetricFamily& family : errors_.Collect()) {
    for (const prometheus::ClientMetric& errors : family.metric) {
      const auto has = [&](const char* name, std::string_view value) {
        return std::ranges::contains(errors.label,
                                     prometheus::ClientMetric::Label{name, std::string(value)});
      };
      if (has("model", model) && has("method", NameOf(method)))
        totals.errors += static_cast<uint64_t>(errors.counter.value);
    }
  }
  return totals;
}

Result<std::unique_ptr<prometheus::Exposer>> Metrics::Expose(const std::string& address,
                                                             std::function<Levels()> read) {
  gauges_ = std::make_shared<Gauges>(std::move(read));
  try {
    auto exposer = std::make_unique<prometheus::Exposer>(address);
    exposer->RegisterCollectable(registry_);
    exposer->RegisterCollectable(gauges_);
    return exposer;
  } catch (const std::exception&) {
    return Fail(Code::kUnavailable,
                "cannot serve metrics on {}: the port is taken, or that is no address of this host "
                "(--metrics-listen)",
                Quoted(address));
  }
}

}  // namespace rondo

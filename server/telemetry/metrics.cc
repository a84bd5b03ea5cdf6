#include "server/telemetry/metrics.h"

#include <prometheus/gauge.h>
#include <prometheus/metric_family.h>

#include <exception>
#include <mutex>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "base/version.h"
#include "server/telemetry/model_series.h"

namespace rondo {
namespace {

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

class Metrics::Models : public prometheus::Collectable {
 public:
  explicit Models(Metrics& metrics) : metrics_(metrics) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    metrics_.ForgetGoneModels();
    Families families;
    metrics_.unserved_->Collect("", families);
    const std::shared_lock lock(metrics_.mutex_);
    for (const auto& [model, own] : metrics_.models_) {
      own.series->Collect(model, families);
      own.series->errors.Collect(model, families);
    }
    return families | std::views::values | std::views::as_rvalue | std::ranges::to<std::vector>();
  }

 private:
  Metrics& metrics_;
};

Metrics::Metrics()
    : registry_(std::make_shared<prometheus::Registry>()),
      collector_(std::make_shared<Models>(*this)),
      loads_(prometheus::BuildCounter()
                 .Name("rondo_model_loads_total")
                 .Help("Readings of a model's files, by whether the newest were served or refused.")
                 .Register(*registry_)),
      unserved_(std::make_unique<ErrorSeries>()) {
  prometheus::BuildGauge()
      .Name("rondo_build_info")
      .Help("The server's version and variant.")
      .Register(*registry_)
      .Add({{"version", std::string(kVersion)}, {"variant", std::string(Variant())}})
      .Set(1);
  for (const char* result : {"served", "refused"}) loads_.Add({{"result", result}});
}

Metrics::~Metrics() = default;

void Metrics::AddModel(const std::string& model, const std::vector<std::string>& devices,
                       std::weak_ptr<const void> version) {
  const std::scoped_lock lock(mutex_);
  PerModel& own = models_[model];
  if (!own.series) own.series = std::make_unique<ModelSeries>();
  for (const std::string& device : devices) own.series->AddDevice(device);
  own.versions.push_back(std::move(version));
}

void Metrics::ForgetGoneModels() {
  const std::scoped_lock lock(mutex_);
  for (PerModel& own : models_ | std::views::values)
    std::erase_if(own.versions, [](const auto& version) { return version.expired(); });
  std::erase_if(models_, [](const auto& at) { return at.second.versions.empty(); });
}

bool Metrics::With(std::string_view model, const auto& record) const {
  const std::shared_lock lock(mutex_);
  const auto found = models_.find(model);
  if (found != models_.end()) record(*found->second.series);
  return found != models_.end();
}

void Metrics::RecordLoad(bool served) {
  loads_.Add({{"result", served ? "served" : "refused"}}).Increment();
}

void Metrics::RecordReply(std::string_view model, Method method, const Latency& latency) {
  With(model, [&](ModelSeries& own) {
    ModelSeries::Durations& durations = own.methods[std::to_underlying(method)];
    durations.request.Observe(latency.request);
    durations.queue.Observe(latency.queue);
    durations.compute.Observe(latency.compute);
  });
}

void Metrics::RecordStreamMessage(std::string_view model, const MessageStats& stats) {
  if (stats.chunks > 0) RecordReply(model, Method::kStream, stats.latency);
  With(model, [&](ModelSeries& own) {
    for (const auto& [counter, count] : {std::pair(&own.chunks, stats.chunks),
                                         {&own.opened, stats.opened},
                                         {&own.imported, stats.imported},
                                         {&own.forked, stats.forked}}) {
      if (count > 0) counter->Increment(static_cast<double>(count));
    }
  });
}

void Metrics::RecordExpiries(std::string_view model, int64_t count) {
  With(model, [&](ModelSeries& own) { own.expired.Increment(static_cast<double>(count)); });
}

void Metrics::RecordError(std::string_view model, Method method, Code code) {
  if (!With(model, [&](ModelSeries& own) { own.errors.CountCall(method, code); }))
    unserved_->CountCall(method, code);
}

void Metrics::RecordSequenceError(std::string_view model, Code code) {
  if (!With(model, [&](ModelSeries& own) { own.errors.CountSequence(code); }))
    unserved_->CountSequence(code);
}

void Metrics::RecordBatch(std::string_view model, std::string_view device, int64_t sequences) {
  With(model, [&](ModelSeries& own) {
    const auto found = own.batch_sizes.find(device);  // A trainer may be on another.
    if (found != own.batch_sizes.end()) found->second.Observe(static_cast<double>(sequences));
  });
}

void Metrics::RecordInferBatch(std::string_view model) {
  With(model, [](ModelSeries& own) { ++own.infer_batches; });
}

Metrics::Totals Metrics::TotalsOf(std::string_view model) const {
  Totals totals;
  With(model, [&](const ModelSeries& own) {
    const ModelSeries::Durations& durations = own.methods[std::to_underlying(Method::kInfer)];
    totals.batches = own.infer_batches;  // Before the replies, so that it is never ahead of them.
    const auto requests = durations.request.Collect().histogram;
    totals.replies = requests.sample_count;
    totals.errors = own.errors.CallsOf(Method::kInfer);
    totals.seconds = {requests.sample_sum, durations.queue.Collect().histogram.sample_sum,
                      durations.compute.Collect().histogram.sample_sum};
  });
  return totals;
}

Result<std::unique_ptr<prometheus::Exposer>> Metrics::Expose(const std::string& address,
                                                             std::function<Levels()> read) {
  gauges_ = std::make_shared<Gauges>(std::move(read));
  try {
    auto exposer = std::make_unique<prometheus::Exposer>(address);
    exposer->RegisterCollectable(registry_);
    exposer->RegisterCollectable(collector_);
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

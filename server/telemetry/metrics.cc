#include "server/telemetry/metrics.h"

#include <prometheus/gauge.h>
#include <prometheus/metric_family.h>

#include <algorithm>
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

prometheus::MetricFamily GaugesOfVersions(const std::string& name, const std::string& help,
                                          const Metrics::Levels& now,
                                          int64_t Metrics::Levels::Version::* value) {
  prometheus::MetricFamily family{name, help, prometheus::MetricType::Gauge};
  for (const auto& [key, version] : now.versions) {
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = {{"model", key.first}, {"version", std::to_string(key.second)}};
    metric.gauge.value = static_cast<double>(version.*value);
  }
  return family;
}

// The caller holds the lock of its thread's shard.
RequestCounts& OwnCounts(ModelSeries& series) {
  std::unique_ptr<RequestCounts>& own = series.shards[OwnShard()];
  if (!own) own = std::make_unique<RequestCounts>();
  return *own;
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
        GaugesOfVersions("rondo_version_sequences", "Live sequences on one version of a model.",
                         now, &Levels::Version::sequences),
        GaugesOfVersions("rondo_version_share", "How many parts of a model's new work it takes.",
                         now, &Levels::Version::share),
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
    const std::scoped_lock lock(metrics_.mutex_);
    for (const auto& [model, own] : metrics_.models_) {
      own.series->Collect(model, families);
      metrics_.Sum(*own.series).Collect(model, families);
      for (const auto& [number, version] : own.versions) {
        version.series->errors.CollectOfVersion(model, number, families);
        metrics_.Sum(*version.series).CollectOfVersion(model, number, families);
      }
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

void Metrics::AddVersion(const std::string& model, int64_t version,
                         const std::vector<std::string>& devices, std::weak_ptr<const void> owner) {
  const std::scoped_lock lock(mutex_);
  const auto locks = LockShards();
  PerModel& own = models_[model];
  if (!own.series) own.series = std::make_unique<ModelSeries>();
  for (const std::string& device : devices) own.series->AddDevice(device);
  if (!own.versions.contains(version))
    own.versions.emplace(version, std::make_unique<ModelSeries>());
  own.versions[version].owners.push_back(std::move(owner));
}

void Metrics::ForgetGoneModels() {
  const std::scoped_lock lock(mutex_);
  bool any_is_gone = false;
  for (PerModel& own : models_ | std::views::values) {
    for (PerVersion& version : own.versions | std::views::values) {
      std::erase_if(version.owners, [](const auto& owner) { return owner.expired(); });
      any_is_gone |= version.owners.empty();
    }
  }
  if (!any_is_gone) return;
  const auto locks = LockShards();
  for (PerModel& own : models_ | std::views::values)
    std::erase_if(own.versions, [](const auto& at) { return at.second.owners.empty(); });
  std::erase_if(models_, [](const auto& at) { return at.second.versions.empty(); });
}

bool Metrics::With(std::string_view model, std::optional<int64_t> version,
                   const auto& record) const {
  const std::scoped_lock lock(shards_[OwnShard()].mutex);
  const auto found = models_.find(model);
  if (found == models_.end()) return false;
  const auto& [series, versions] = found->second;
  record(*series);
  const auto own = version ? versions.find(*version) : versions.end();
  if (own != versions.end()) record(*own->second.series);
  return true;
}

void Metrics::Count(std::string_view model, std::optional<int64_t> version,
                    const auto& record) const {
  With(model, version, [&](ModelSeries& series) { record(OwnCounts(series)); });
}

void Metrics::WithVersion(std::string_view model, int64_t version, const auto& record) const {
  const std::scoped_lock lock(shards_[OwnShard()].mutex);
  const auto found = models_.find(model);
  if (found == models_.end()) return;
  const auto own = found->second.versions.find(version);
  if (own != found->second.versions.end()) record(*own->second.series);
}

RequestCounts Metrics::Sum(const ModelSeries& series) const {
  RequestCounts sum;
  for (auto [shard, counts] : std::views::zip(shards_, series.shards)) {
    const std::scoped_lock lock(shard.mutex);
    if (counts) sum.Add(*counts);
  }
  return sum;
}

std::vector<std::unique_lock<std::mutex>> Metrics::LockShards() {
  std::vector<std::unique_lock<std::mutex>> locks;
  locks.reserve(kShards);
  for (Shard& shard : shards_) locks.emplace_back(shard.mutex);
  return locks;
}

void Metrics::RecordLoad(bool served) {
  loads_.Add({{"result", served ? "served" : "refused"}}).Increment();
}

void Metrics::RecordReply(std::string_view model, std::optional<int64_t> version, Method method,
                          const Latency& latency) {
  Count(model, version,
        [&](RequestCounts& own) { own.methods[std::to_underlying(method)].Observe(latency); });
}

void Metrics::RecordStreamMessage(std::string_view model, const MessageStats& stats) {
  Count(model, std::nullopt, [&](RequestCounts& own) {
    if (stats.chunks > 0) own.methods[std::to_underlying(Method::kStream)].Observe(stats.latency);
    own.chunks += stats.chunks;
    own.opened += stats.opened;
    own.imported += stats.imported;
    own.forked += stats.forked;
  });
}

void Metrics::RecordExpiries(std::string_view model, int64_t count) {
  Count(model, std::nullopt, [&](RequestCounts& own) { own.expired += count; });
}

void Metrics::RecordError(std::string_view model, std::optional<int64_t> version, Method method,
                          Code code) {
  if (!With(model, version, [&](ModelSeries& own) { own.errors.CountCall(method, code); }))
    unserved_->CountCall(method, code);
}

void Metrics::RecordSequenceError(std::string_view model, Code code) {
  if (!With(model, std::nullopt, [&](ModelSeries& own) { own.errors.CountSequence(code); }))
    unserved_->CountSequence(code);
}

void Metrics::RecordBatch(std::string_view model, std::string_view device, int64_t sequences) {
  With(model, std::nullopt, [&](ModelSeries& own) {
    const auto found = own.batch_sizes.find(device);  // A trainer may be on another.
    if (found != own.batch_sizes.end()) found->second.Observe(static_cast<double>(sequences));
  });
}

void Metrics::RecordInferBatch(std::string_view model, std::optional<int64_t> version) {
  Count(model, version, [](RequestCounts& own) { ++own.infer_batches; });
}

void Metrics::RecordChunksOf(std::string_view model, int64_t version, int64_t chunks,
                             const Latency& latency) {
  WithVersion(model, version, [&](ModelSeries& series) {
    RequestCounts& own = OwnCounts(series);
    own.methods[std::to_underlying(Method::kStream)].Observe(latency);
    own.chunks += chunks;
  });
}

void Metrics::RecordSequenceErrorOf(std::string_view model, int64_t version, Code code) {
  WithVersion(model, version,
              [&](ModelSeries& own) { own.errors.CountCall(Method::kStream, code); });
}

Metrics::Totals Metrics::TotalsOf(std::string_view model, std::optional<int64_t> version) const {
  const std::scoped_lock lock(mutex_);
  const auto found = models_.find(model);
  if (found == models_.end()) return {};
  const auto& versions = found->second.versions;
  if (version && !versions.contains(*version)) return {};
  const ModelSeries& series = version ? *versions.at(*version).series : *found->second.series;
  // A thread counts a batch after a reply, in one shard. So batches are never ahead of replies.
  const RequestCounts sum = Sum(series);
  const auto& [request, queue, compute] = sum.methods[std::to_underlying(Method::kInfer)];
  return {request.count(),
          series.errors.CallsOf(Method::kInfer),
          sum.infer_batches,
          {request.sum(), queue.sum(), compute.sum()}};
}

std::vector<double> Metrics::Histogram::Bounds() {
  return {Latencies::kBounds.begin(), Latencies::kBounds.end()};
}

Metrics::Histogram Metrics::HistogramOf(std::string_view model,
                                        const std::vector<Method>& methods) const {
  Latencies all;
  const std::scoped_lock lock(mutex_);
  if (const auto found = models_.find(model); found != models_.end()) {
    const RequestCounts sum = Sum(*found->second.series);
    for (const Method method : methods) all.Add(sum.methods[std::to_underlying(method)].request);
  }
  return {all.sum(), {all.counts().begin(), all.counts().end()}};
}

std::unique_ptr<prometheus::Exposer> Metrics::Expose(const std::string& address,
                                                     std::function<Levels()> read) {
  gauges_ = std::make_shared<Gauges>(std::move(read));
  try {
    auto exposer = std::make_unique<prometheus::Exposer>(address);
    exposer->RegisterCollectable(registry_);
    exposer->RegisterCollectable(collector_);
    exposer->RegisterCollectable(gauges_);
    return exposer;
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace rondo

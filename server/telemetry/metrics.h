// What the server tells Prometheus.
#pragma once

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/family.h>
#include <prometheus/registry.h>

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/result.h"
#include "base/shard.h"

namespace rondo {

enum class Method : uint8_t { kForward, kBackward, kStream, kStep, kInfer };

class ErrorSeries;
struct ModelSeries;
struct RequestCounts;

// Any thread may call it. Labels take only what was added: models and versions that are in memory.
class Metrics {
 public:
  struct Latency {  // In seconds.
    double request, queue, compute;
  };

  // What a stream's message did.
  struct MessageStats {
    Latency latency;
    int64_t chunks = 0;
    int64_t opened = 0, imported = 0, forked = 0;
  };

  // Of Infer, since the version was added.
  struct Totals {
    uint64_t replies = 0, errors = 0;
    uint64_t batches = 0;  // In which any of those replies was computed.
    Latency seconds{};
  };

  // Of successful replies, since the model was added.
  struct Histogram {
    static std::vector<double> Bounds();

    double seconds = 0;
    std::vector<uint64_t> counts;  // Up to each bound from the one before, and past the last.
  };

  // What is read when Prometheus asks.
  struct Levels {
    struct Device {
      int64_t used_bytes, reserved_bytes, used_slots, slots;
    };

    struct Version {
      int64_t sequences = 0, share = 0;
    };

    std::map<std::string, Device> devices;
    std::map<std::pair<std::string, int64_t>, Version> versions;
    std::map<std::string, int64_t> sequences;  // By model.
    int64_t served_models = 0, refused_models = 0, streams = 0;
    int64_t tapes = 0, tape_bytes = 0, trainers = 0;
  };

  Metrics();
  ~Metrics();

  // A version keeps its series while any `owner` that was added for it lives, and a model while any
  // of its versions does.
  void AddVersion(const std::string& model, int64_t version,
                  const std::vector<std::string>& devices, std::weak_ptr<const void> owner);
  void ForgetGoneModels();
  void RecordLoad(bool served);

  // Where these take a version that may be absent, they count for both it and its model.
  void RecordReply(std::string_view model, std::optional<int64_t> version, Method method,
                   const Latency& latency);
  void RecordStreamMessage(std::string_view model, const MessageStats& stats);
  void RecordExpiries(std::string_view model, int64_t count);
  // For these two, a model that is not served counts under the empty name.
  void RecordError(std::string_view model, std::optional<int64_t> version, Method method,
                   Code code);
  void RecordSequenceError(std::string_view model, Code code);
  void RecordBatch(std::string_view model, std::string_view device, int64_t sequences);
  void RecordInferBatch(std::string_view model, std::optional<int64_t> version);
  // A stream's message may be of several versions, so these two count for the version alone.
  void RecordChunksOf(std::string_view model, int64_t version, int64_t chunks,
                      const Latency& latency);
  void RecordSequenceErrorOf(std::string_view model, int64_t version, Code code);

  // Without a version, of the whole model.
  Totals TotalsOf(std::string_view model, std::optional<int64_t> version) const;
  Histogram HistogramOf(std::string_view model, const std::vector<Method>& methods) const;

  // Serves /metrics at CivetWeb's addresses until the result is destroyed. Null where it cannot.
  std::unique_ptr<prometheus::Exposer> Expose(const std::string& address,
                                              std::function<Levels()> read);

 private:
  struct PerVersion {
    std::unique_ptr<ModelSeries> series;
    std::vector<std::weak_ptr<const void>> owners;
  };
  struct PerModel {
    std::unique_ptr<ModelSeries> series;
    std::map<int64_t, PerVersion> versions;
  };
  struct alignas(64) Shard {
    std::mutex mutex;
  };
  class Gauges;
  class Models;

  // Calls `record` with the model's series and with the version's. Returns whether the model has
  // any.
  bool With(std::string_view model, std::optional<int64_t> version, const auto& record) const;
  // The same with the counts of this thread's shard.
  void Count(std::string_view model, std::optional<int64_t> version, const auto& record) const;
  // Calls `record` with the version's series alone.
  void WithVersion(std::string_view model, int64_t version, const auto& record) const;
  // For these two, `mutex_` is held.
  RequestCounts Sum(const ModelSeries& series) const;
  std::vector<std::unique_lock<std::mutex>> LockShards();

  std::shared_ptr<prometheus::Registry> registry_;
  std::shared_ptr<Gauges> gauges_;
  std::shared_ptr<Models> collector_;
  prometheus::Family<prometheus::Counter>& loads_;
  std::unique_ptr<ErrorSeries> unserved_;
  // Any one of these locks is enough to read the models, and a change needs all.
  mutable std::mutex mutex_;
  mutable std::array<Shard, kShards> shards_;
  std::map<std::string, PerModel, std::less<>> models_;
};

}  // namespace rondo

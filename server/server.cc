#include "server/server.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <set>
#include <thread>
#include <utility>

#include "base/format.h"
#include "base/kept_blocks.h"
#include "base/text.h"
#include "base/version.h"
#include "server/loader/repository.h"
#include "server/reloader.h"
#include "server/rpc/http/listener.h"
#include "server/rpc/link/links.h"
#include "server/rpc/listen_address.h"
#include "server/rpc/open_files.h"
#include "server/runtime/runtime.h"
#include "server/runtime/watchdog.h"
#include "server/storage.h"
#include "server/telemetry/metrics.h"
#include "server/threads.h"
#include "server/version_search.h"

namespace rondo {
namespace {

// The files that say who the server is, and who may call it. Either may be null.
class Credentials {
 public:
  static Result<Credentials> Open(const ServerOptions& options) {
    Credentials opened;
    if (!options.tls.certificate.empty()) {
      RONDO_ASSIGN(opened.certificates, Certificates::Open(options.tls));
    }
    if (options.tokens.empty()) return opened;
    if (!opened.certificates)
      spdlog::warn("without TLS, anyone on the network can read the tokens");
    RONDO_ASSIGN(opened.tokens, Tokens::Open(options.tokens));
    return opened;
  }

  void Refresh() {
    if (certificates) Announce("certificates", certificates->Refresh());
    if (tokens) Announce("tokens", tokens->Refresh());
  }

  std::unique_ptr<Certificates> certificates;
  std::unique_ptr<Tokens> tokens;

 private:
  void Announce(const std::string& what, const Result<bool>& changed) {
    const std::string problem = changed ? "" : changed.error().message;
    if (std::exchange(problems_[what], problem) != problem && !changed) {
      spdlog::error("{}; the {} stay as they were", problem, what);
    }
    if (changed.value_or(false)) spdlog::info("the {} have changed", what);
  }

  std::map<std::string, std::string> problems_;
};

Metrics::Levels ReadLevels(const ServerContext& context) {
  const Runtime& runtime = context.runtime;
  Metrics::Levels levels{.streams = context.streams.size(),
                         .tapes = context.tapes.size(),
                         .tape_bytes = context.tapes.bytes(),
                         .trainers = context.trainers.size()};
  for (const Device* device : runtime.devices()) {
    levels.devices[device->name()] = {device->pool().bytes_in_use(),
                                      device->pool().bytes_reserved(), device->sequences(),
                                      device->max_sequences()};
  }
  const auto add = [&](const Version& version, int64_t share) {
    const int64_t sequences = version.sequences();
    levels.sequences[version.model->name] += sequences;
    Metrics::Levels::Version& own = levels.versions[{version.model->name, version.model->version}];
    own = {own.sequences + sequences, own.share + share};
  };
  const std::vector retired = runtime.Retired();
  std::set<std::shared_ptr<const Version>> uncounted(retired.begin(), retired.end());
  for (const auto& [name, entry] : runtime.catalog()) {
    ++(entry.served ? levels.served_models : levels.refused_models);
    for (const auto& version : entry.versions()) {
      add(*version, entry.ShareOf(*version));
      uncounted.erase(version);  // A rollback may have come in between.
    }
  }
  for (const auto& version : uncounted) add(*version, 0);
  return levels;
}

// Work that a stuck device holds can neither be answered nor be freed, so only the end of the
// process lets its callers go elsewhere. Streams on other devices have a moment for their
// snapshots.
[[noreturn]] void GiveUp(const Error& error, Listener& listener, Streams& streams) {
  spdlog::critical("{}, so the server ends", error.message);
  listener.ReportNotServing();
  streams.HandOver();
  std::this_thread::sleep_for(Seconds(2));
  std::_Exit(1);
}

// It holds two of the largest messages, and the flow-control windows of some streams.
int64_t IntakeLimit(const ServerOptions& options) {
  return std::max(
      {options.devices.each.max_bytes, 2 * options.limits.message_bytes, int64_t{32} << 20});
}

Regions::Options FitToFiles(const ServerOptions& options) {
  Regions::Options fitted = options.regions;
  fitted.max_regions = std::min(fitted.max_regions, MostRegions());
  if (options.allow_shared_memory && fitted.max_regions < options.regions.max_regions) {
    spdlog::warn("--max-regions is lowered to {}; raise the hard limit of open files (ulimit -Hn)",
                 fitted.max_regions);
  }
  return fitted;
}

Blocks::Options BlockLimits(const ServerOptions& options) {
  Blocks::Options limits = options.blocks;
  limits.max_blocks = options.regions.max_regions;
  limits.max_caller_blocks = options.regions.max_per_owner;
  return limits;
}

Links::Options LinkLimits(const ServerOptions& options) {
  return {std::min(options.regions.max_regions, MostLinks()), options.regions.max_per_owner};
}

// "SCHEME://ADDRESS/PATH" for each.
std::string Urls(std::string_view scheme, std::vector<std::string> addresses,
                 std::string_view path) {
  for (std::string& address : addresses) address = Format("{}://{}/{}", scheme, address, path);
  return Join(addresses, " and ");
}

Result<std::unique_ptr<prometheus::Exposer>> StartMetrics(const ServerOptions& options,
                                                          const ServerContext& context) {
  constexpr std::string_view kFlag = "--metrics-listen";
  RONDO_ASSIGN(const auto address, ListenAddress::Resolve(options.metrics_listen, kFlag));
  auto exposer = context.metrics.Expose(address.ForCivetWeb(), [&] { return ReadLevels(context); });
  if (!exposer) return CannotListen(options.metrics_listen, kFlag);
  exposer->RegisterCollectable(context.tracer->metrics());
  spdlog::info("metrics on {}",
               Urls("http", address.WithPort(exposer->GetListeningPorts().at(0)), "metrics"));
  return exposer;
}

// Null where it is off.
Result<std::unique_ptr<http::Listener>> StartHttp(const ServerOptions& options,
                                                  const Certificates* certificates,
                                                  ServerContext& context) {
  if (options.http_listen.empty()) return nullptr;
  RONDO_ASSIGN(auto listener, http::Listener::Start({options.http_listen, options.http_origins,
                                                     options.listener.keepalive_seconds,
                                                     options.listener.connection_seconds},
                                                    certificates, context));
  spdlog::info("HTTP on {}",
               Urls(certificates != nullptr ? "https" : "http", listener->addresses(), ""));
  return listener;
}

}  // namespace

Status RunServer(ServerOptions options) {
  const std::chrono::seconds patience(options.drain_seconds);
  StopSignals stop(patience);
  RaiseFileLimit();
  CaptureGrpcLogs();
  spdlog::info("rondo-server {}", VersionLine());
  RONDO_TRY(FindModels(options.models));  // Before the devices, which are slow to start.
  RONDO_ASSIGN(Credentials credentials, Credentials::Open(options));
  RONDO_ASSIGN(ExportSpans exporter, MakeOtlpExporter(options.otlp));
  if (exporter) spdlog::info("spans go to {}", options.otlp.endpoint);

  RequestTracer tracer(options.tracing, std::move(exporter));
  Metrics metrics;
  Regions regions(FitToFiles(options));
  Blocks blocks(BlockLimits(options));
  Quotas quotas(options.max_caller_sequences);
  options.devices.each.on_batch = [&](const Device& device, const Model& model, int64_t sequences) {
    metrics.RecordBatch(model.name, device.name(), sequences);
  };
  RONDO_ASSIGN(Devices devices, StartDevices(options.devices));
  for (const std::string& note : devices.notes) spdlog::warn("not using a GPU: {}", note);
  for (const auto& device : devices.chosen) {
    spdlog::info("device {} is {}", device->name(), device->description());
  }
  HostMemory::SetLimit(options.devices.host_memory);
  spdlog::info("the server keeps within {} MiB of host memory", HostMemory::limit() >> 20);
  Runtime runtime(std::move(devices));
  const LoadLimits load_limits{options.max_model_bytes, HostMemoryLimit(options.devices),
                               HostThreads(options.devices)};
  Reloader reloader(options.models, load_limits, runtime, metrics);
  RONDO_ASSIGN(Storage storage, OpenStorage(options, runtime, reloader));
  RONDO_TRY(reloader.Reload());
  if (runtime.catalog().empty()) {
    spdlog::warn("there are no models in {}", JsonString(options.models.string()));
  }
  VersionSearch search(runtime, metrics,
                       {options.models, load_limits, options.max_resumed_versions});
  Streams streams(runtime, {.limits = options.limits,
                            .idle_limit = Seconds(options.idle_seconds),
                            .load_version = std::bind_front(&VersionSearch::Submit, &search)});
  SequenceQueues sequences(
      runtime,
      {.idle_limit = Seconds(options.idle_seconds),
       .on_opened = [&](auto& model) { metrics.RecordStreamMessage(model, {.opened = 1}); },
       .on_expired = [&](auto& model) { metrics.RecordExpiries(model, 1); }});
  Tapes tapes(options.tapes);
  Trainers trainers(
      {.max_trainers = options.max_trainers,
       .max_per_caller = options.max_caller_trainers,
       .idle_limit = Seconds(options.idle_seconds),
       .write_checkpoint = options.checkpoints.empty() ? nullptr : storage.write_checkpoint});
  ServerContext context{runtime,
                        streams,
                        sequences,
                        tapes,
                        trainers,
                        quotas,
                        metrics,
                        credentials.tokens.get(),
                        options.limits,
                        options.allow_training,
                        std::move(storage),
                        std::make_shared<Intake>(IntakeLimit(options))};
  context.tracer = &tracer;
  std::unique_ptr<Links> links;
  if (options.allow_shared_memory) {
    context.regions = &regions;
    context.blocks = &blocks;
    RONDO_ASSIGN(links, Links::Start(LinkLimits(options), context));
    context.links = links.get();
  }

  RONDO_ASSIGN(const auto exposer, StartMetrics(options, context));
  stop.BeginServing();
  RONDO_ASSIGN(const auto listener,
               Listener::Start(options.listener, credentials.certificates.get(), context));
  if (!options.listener.probe_address.empty())
    spdlog::info("probes on {}", Join(listener->probe_addresses(), " and "));
  Result<std::unique_ptr<http::Listener>> started =
      StartHttp(options, credentials.certificates.get(), context);
  if (!started) {
    listener->Drain(patience, [] {});  // Its clients may have come already.
    return std::unexpected(started.error());
  }
  const std::unique_ptr<http::Listener> http = *std::move(started);
  spdlog::info("listening on {}", Join(listener->addresses(), " and "));
  std::jthread polling = Every(options.poll_seconds, [&] { reloader.Poll(); });
  const std::jthread expiring = Every(std::min(options.idle_seconds / 2, 1.0), [&] {
    streams.ExpireIdle();
    sequences.ExpireIdle();
  });
  const std::jthread tending = Every(1, [&] {
    tapes.Expire();
    KeptBlocks::FreeUnused();
    if (options.allow_shared_memory) regions.Tend();
    metrics.ForgetGoneModels();
    credentials.Refresh();
  });
  Watchdog watchdog(runtime.devices());
  const std::jthread watching = Every(Watchdog::kPeriod.count(), [&] {
    if (const Status sound = watchdog.Look(); !sound) GiveUp(sound.error(), *listener, streams);
    if (HostMemory::TakeShortage()) runtime.Trim();
  });

  stop.Wait();
  spdlog::info("draining for up to {} s", options.drain_seconds);
  polling.request_stop();
  std::jthread saving([&] {  // Beside the drain, which can take all the time that there is.
    for (const Error& error : trainers.Stop()) spdlog::error("{}", error.message);
  });
  listener->Drain(patience, [&] {
    if (http) http->Drain();
  });
  saving.join();
  spdlog::info("stopped");
  return {};
}

}  // namespace rondo

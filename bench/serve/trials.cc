#include "bench/serve/trials.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <future>
#include <limits>
#include <print>
#include <utility>

#include "base/format.h"
#include "bench/serve/core_meter.h"

namespace rondo::bench {
namespace {

constexpr double kMiB = 1 << 20;
// Where all searches run, those with one sequence to a call begin so many times lower.
constexpr int64_t kFewerSingles = 20;

Status Answered(const load::Report& report) {
  if (report.first_error) return std::unexpected(*report.first_error);
  if (report.sent == report.due) return {};
  return Fail(Code::kResourceExhausted, "the load fell behind; lower --sequences");
}

std::string Milliseconds(const load::Histogram& seconds) {
  return Format("{:.2f}/{:.2f}", seconds.Quantile(0.5) * 1e3, seconds.Quantile(0.99) * 1e3);
}

// The replies so far, and the sum of their latencies.
struct Latencies {
  int64_t count = 0;
  double sum = 0;
};

// They are from before the load, after each second, and at its end.
load::Seconds BacklogGrowth(const std::vector<Latencies>& all) {
  const Latencies &first = all[all.size() / 3], &second = all[all.size() * 2 / 3],
                  &end = all.back();
  if (first.count == second.count || second.count == end.count) return {};
  const auto mean = [](const Latencies& from, const Latencies& to) {
    return (to.sum - from.sum) / static_cast<double>(to.count - from.count);
  };
  return load::Seconds(mean(second, end) - mean(first, second));
}

}  // namespace

Workload ServeSettings::Small() const {
  return {.precision = precision,
          .layers = 2,
          .hidden = hidden,
          .inputs = 80,
          .interval = load::Seconds(0.01),
          .p99_limit = load::Seconds(p99_ms.value_or(5) / 1e3),
          .snapshot_steps = 100};
}

Workload ServeSettings::Large() const {
  return {.precision = precision,
          .layers = 8,
          .hidden = 1024,
          .inputs = 240,
          .interval = load::Seconds(0.06),
          .p99_limit = load::Seconds(p99_ms.value_or(25) / 1e3),
          .snapshot_steps = 1024};
}

Trials::Trials(ServeSettings settings, std::filesystem::path folder)
    : settings_(std::move(settings)),
      folder_(std::move(folder)),
      type_(ParsePrecision(settings_.precision).value_or(DType::kF32)) {}

Workload Trials::WorkloadOf(const LoadKind& kind) const {
  return kind.large ? settings_.Large() : settings_.Small();
}

Result<std::unique_ptr<Child>> Trials::StartServer(const LoadKind& kind) const {
  if (kind.route == Route::kEcho) {
    return Child::Start({"/proc/self/exe", "--echo", "--precision=" + settings_.precision,
                         Format("--hidden={}", settings_.hidden)},
                        folder_ / "echo.log");
  }
  const std::filesystem::path models = folder_ / (kind.large ? "large" : "small");
  if (!std::filesystem::exists(models)) RONDO_TRY(WorkloadOf(kind).WriteModel(models));
  return StartServer(models, kind.route);
}

Result<std::unique_ptr<Child>> Trials::StartServer(const std::filesystem::path& models,
                                                   Route route) const {
  std::vector<std::string> command = {settings_.server, "--models=" + models.string(),
                                      "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0",
                                      "--max-sequences=10000000"};
  if (route == Route::kShared) command.emplace_back("--allow-shared-memory");
  command.insert(command.end(), settings_.server_flags.begin(), settings_.server_flags.end());
  return Child::Start(std::move(command), folder_ / "server.log");
}

Result<bool> Trials::ServerHasGpu() const {
  RONDO_ASSIGN(const auto server, StartServer(kFullLoad));
  RONDO_ASSIGN(const v1::ModelInfo model, Client(server->address()).FindModel(kModel));
  return IsOnGpu(model);
}

bool Trials::IsOnGpu(const v1::ModelInfo& model) {
  return std::ranges::any_of(model.placements(), [](const v1::Placement& placement) {
    return placement.device().starts_with("cuda");
  });
}

int64_t Trials::BatchOf(const LoadKind& kind, int64_t sequences) const {
  return std::clamp<int64_t>(sequences / settings_.connections, 1,
                             kind.single ? 1 : kMostInMessage);
}

load::Load Trials::LoadOf(const LoadKind& kind, int64_t sequences, double seconds) const {
  const Workload workload = WorkloadOf(kind);
  return {
      .model = kModel,
      .sequences = sequences,
      .batch = BatchOf(kind, sequences),
      .replaced = 0.01,
      .longer = 0.05,
      .interval = workload.interval,
      .warm_up = load::Seconds(settings_.warm_up_seconds),
      .duration = load::Seconds(seconds),
      // Snapshots fall due by steps alone.
      .stream = {.snapshot_steps = workload.snapshot_steps, .snapshot_bytes = int64_t{1} << 50}};
}

Status Trials::CheckShared(int64_t shared, int64_t streams) {
  if (shared == streams) return {};
  return Fail(Code::kFailedPrecondition,
              "only {} of {} streams went through shared memory; check the server's limits", shared,
              streams);
}

Result<Trials::Measured> Trials::Drive(const Child& server, const LoadKind& kind,
                                       const load::Load& load) const {
  const int64_t sharing = std::max<int64_t>(load.callers() / settings_.connections, 1);
  const Client client(server.address(), {.streams_per_connection = static_cast<int>(sharing),
                                         .shared_memory = kind.route == Route::kShared});
  Measured measured{.sequences = load.sequences, .batch = load.batch};
  std::optional<CoreMeter> server_meter, load_meter;
  std::optional<Result<Child::Memory>> halfway;
  Result<Child::Memory> end;
  const auto read_memory = [&]() -> Result<Child::Memory> {
    return kind.route == Route::kEcho ? Child::Memory() : server.ReadMemory();
  };
  std::vector<Latencies> latencies(1);
  const load::Observer observer{
      .began =
          [&] {
            server_meter.emplace(server.id());
            load_meter.emplace(getpid());
          },
      .each_second =
          [&](const load::Report& so_far) {
            latencies.push_back({so_far.latency.count(), so_far.latency.sum()});
            if (!halfway && so_far.elapsed + load::Seconds(0.6) > load.duration / 2)
              halfway = read_memory();
          },
      .ended =
          [&] {
            measured.server_cores = server_meter.transform(&CoreMeter::Read).value_or(0);
            measured.load_cores = load_meter.transform(&CoreMeter::Read).value_or(0);
            end = read_memory();
          }};
  RONDO_ASSIGN(measured.report, load::Run(client, load, observer));
  RONDO_ASSIGN(measured.halfway, Result<Child::Memory>(halfway.value_or(end)));
  RONDO_ASSIGN(measured.end, Result<Child::Memory>(end));
  const load::Report& report = measured.report;
  latencies.push_back({report.latency.count(), report.latency.sum()});
  measured.backlog_growth = BacklogGrowth(latencies);
  std::println(stderr,
               "  {} {}: p50/p99 {} ms, queue {}, compute {}, batch {:.0f}/{:.0f}, cores: server "
               "{:.1f}, load {:.1f}{}{}",
               kind.name, load.sequences, Milliseconds(report.latency), Milliseconds(report.queue),
               Milliseconds(report.compute), report.batch_size.Quantile(0.5),
               report.batch_size.Quantile(0.99), measured.server_cores, measured.load_cores,
               report.sent < report.due ? Format("; sent {} of {}", report.sent, report.due) : "",
               report.first_error ? "; " + report.first_error->message : "");
  if (kind.route == Route::kShared) RONDO_TRY(CheckShared(report.shared_streams, load.callers()));
  return measured;
}

void Trials::Record(std::string_view trial, int64_t sequences, std::string_view figure,
                    double value) {
  std::println("{:<10}{:>8} sequences  {:<24}{:>12.7g}", trial, sequences, figure, value);
  std::fflush(stdout);
  csv_ += Format("{},{},{},{:.7g}\n", trial, sequences, figure, value);
}

Status Trials::RecordLatency(std::string_view trial, const Measured& measured) {
  const load::Report& report = measured.report;
  std::println("on {} by {}", report.last.device(), report.last.kernel());
  for (const auto& [figure, share] : {std::pair("p50_ms", 0.5), {"p99_ms", 0.99}, {"max_ms", 1}}) {
    Record(trial, measured.sequences, figure, report.latency.Quantile(share) * 1e3);
  }
  Record(trial, measured.sequences, "queue_p99_ms", report.queue.Quantile(0.99) * 1e3);
  Record(trial, measured.sequences, "compute_p99_ms", report.compute.Quantile(0.99) * 1e3);
  Record(trial, measured.sequences, "batch_p50", report.batch_size.Quantile(0.5));
  Record(trial, measured.sequences, "server_cores", measured.server_cores);
  Record(trial, measured.sequences, "load_cores", measured.load_cores);
  return Answered(report);
}

void Trials::RecordMemory(std::string_view trial, const Measured& measured) {
  for (const auto& [when, memory] :
       {std::pair("halfway", measured.halfway), {"end", measured.end}}) {
    Record(trial, measured.sequences, Format("host_mib_{}", when), memory.host / kMiB);
    Record(trial, measured.sequences, Format("device_mib_{}", when), memory.device / kMiB);
  }
}

Status Trials::Steady() {
  for (const LoadKind& kind : settings_.loads.empty() ? std::vector{kFullLoad} : settings_.loads) {
    RONDO_ASSIGN(const auto server, StartServer(kind));
    RONDO_ASSIGN(const Measured measured,
                 Drive(*server, kind, LoadOf(kind, settings_.sequences, settings_.seconds)));
    const std::string trial =
        kind.name == kFullLoad.name ? "steady" : Format("steady_{}", kind.name);
    RONDO_TRY(RecordLatency(trial, measured));
    if (kind.route != Route::kEcho) RecordMemory(trial, measured);
  }
  return {};
}

// Grows or shrinks the load until one is held and one is not, and then halves the gap down to a
// tenth.
Result<Trials::Measured> Trials::FindMostHeld(
    const Child& server, const LoadKind& kind, int64_t sequences,
    const std::function<load::Load(int64_t)>& load_of) const {
  constexpr int64_t kNone = std::numeric_limits<int64_t>::max();
  Measured held;
  for (int64_t dropped = kNone;
       dropped - held.sequences > std::max<int64_t>(held.sequences / 10, 1);) {
    const load::Load load = load_of(sequences);
    RONDO_ASSIGN(Measured measured, Drive(server, kind, load));
    if (Answered(measured.report) && measured.backlog_growth < load.interval &&
        load::Seconds(measured.report.latency.Quantile(0.99)) < load.p99_limit) {
      held = std::move(measured);
    } else {
      dropped = sequences;
    }
    const auto last = static_cast<double>(sequences);
    if (dropped == kNone) {
      sequences = static_cast<int64_t>(std::ceil(last * settings_.growth));
    } else if (held.sequences == 0) {
      sequences = std::max<int64_t>(static_cast<int64_t>(last / settings_.growth), 1);
    } else {
      sequences = (held.sequences + dropped) / 2;
    }
  }
  return held;
}

Status Trials::Search(const LoadKind& kind, int64_t sequences) {
  RONDO_ASSIGN(const auto server, StartServer(kind));
  const auto load_of = [&](int64_t count) {
    load::Load load = LoadOf(kind, count, settings_.trial_seconds);
    load.p99_limit = WorkloadOf(kind).p99_limit;
    return load;
  };
  RONDO_ASSIGN(const Measured held, FindMostHeld(*server, kind, sequences, load_of));
  const std::string_view trial = kind.large ? "large" : "capacity";
  Record(trial, held.sequences, kind.figure, static_cast<double>(held.sequences));
  if (held.sequences == 0) return {};
  if (kind.route == Route::kGrpc)
    Record(trial, held.sequences, "sequences_to_a_call", static_cast<double>(held.batch));
  if (kind.large) RecordMemory(trial, held);
  return {};
}

Status Trials::Capacity() {
  for (const LoadKind& kind : settings_.loads) RONDO_TRY(Search(kind, settings_.sequences));
  if (!settings_.loads.empty()) return {};
  for (const LoadKind& kind : kLoadKinds) {
    const int64_t first = settings_.sequences / (kind.single ? kFewerSingles : 1);
    if (!kind.large) RONDO_TRY(Search(kind, std::max<int64_t>(first, 1)));
  }
  return {};
}

Status Trials::Large() { return Search(kLargeLoad, settings_.sequences); }

Status Trials::BesideBackward() {
  RONDO_ASSIGN(const auto server, StartServer(kFullLoad));
  const int64_t steps = settings_.backward_steps;
  RONDO_ASSIGN(const Tensor x, load::RandomTensor({steps, 1, settings_.Small().inputs}, type_));
  RONDO_ASSIGN(const Tensor dy, load::RandomTensor({steps, 1, Workload::kOutputs}, type_));
  std::atomic<bool> enough = false;
  auto backward = std::async(std::launch::async, [&] {
    const Client client(server->address());
    Result<BackwardReply> reply;
    do {
      reply = client.Backward(kModel, {x.view()}, {dy.view()});
    } while (reply && !enough);
    return reply;
  });
  const Result<Measured> measured = Drive(
      *server, kFullLoad, LoadOf(kFullLoad, settings_.sequences, settings_.trial_seconds * 2));
  enough = true;
  RONDO_ASSIGN(const BackwardReply last, backward.get());
  RONDO_TRY(measured);
  Record("backward", settings_.sequences, "last_backward_s", last.execution.compute_seconds());
  return RecordLatency("backward", *measured);
}

Status Trials::Memory() {
  for (const int64_t tenths : {1, 4, 7, 10}) {
    const int64_t sequences = std::max<int64_t>(settings_.sequences * tenths / 10, 1);
    RONDO_ASSIGN(const auto server, StartServer(kFullLoad));
    RONDO_ASSIGN(
        const Measured measured,
        Drive(*server, kFullLoad, LoadOf(kFullLoad, sequences, settings_.trial_seconds * 2)));
    RONDO_TRY(Answered(measured.report));
    RecordMemory("memory", measured);
  }
  return {};
}

}  // namespace rondo::bench

#include "bench/serve/trials.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <print>
#include <utility>

#include "base/format.h"
#include "bench/serve/echo.h"
#include "files/file.h"
#include "files/safetensors.h"

namespace rondo::bench {
namespace {

constexpr const char* kModel = "lstm";
constexpr int64_t kMostInMessage = 256;
constexpr int64_t kStepsPerSecond = 100;
constexpr double kMiB = 1 << 20;

Status Answered(const load::Report& report) {
  if (report.first_error) return std::unexpected(*report.first_error);
  if (report.sent == report.due) return {};
  return Fail(Code::kResourceExhausted, "the load fell behind; lower --sequences");
}

}  // namespace

Trials::Trials(ServeSettings settings, std::filesystem::path folder)
    : settings_(std::move(settings)),
      folder_(std::move(folder)),
      type_(ParsePrecision(settings_.precision).value_or(DType::kF32)) {}

Status Trials::WriteModel() const {
  const int64_t hidden = settings_.hidden;
  std::map<std::string, Shape> shapes = {{"head.weight", {kOutputs, hidden}},
                                         {"head.bias", {kOutputs}}};
  for (const int layer : {0, 1}) {
    shapes[Format("weight_ih_l{}", layer)] = {4 * hidden, layer == 0 ? kInputs : hidden};
    shapes[Format("weight_hh_l{}", layer)] = {4 * hidden, hidden};
    for (const char* bias : {"ih", "hh"}) shapes[Format("bias_{}_l{}", bias, layer)] = {4 * hidden};
  }
  NamedTensors weights;
  for (const auto& [name, shape] : shapes) {
    RONDO_ASSIGN(const Tensor unit, load::RandomTensor(shape, DType::kF32));
    std::vector<float> values = unit.view().ToFloats();
    for (float& value : values) value /= std::sqrt(static_cast<float>(hidden));
    weights[name] = Tensor::FromFloats(shape, values);
  }
  RONDO_TRY(WriteSafetensors(folder_ / "lstm.safetensors", weights));
  return WriteFile(
      folder_ / "lstm.json",
      Format(R"({{"precision": "{}", "after": [{{"linear": "head"}}]}})", settings_.precision));
}

Result<std::unique_ptr<Child>> Trials::StartServer() const {
  std::vector<std::string> command = {settings_.server, "--models=" + folder_.string(),
                                      "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0",
                                      "--max-sequences=10000000"};
  command.insert(command.end(), settings_.server_flags.begin(), settings_.server_flags.end());
  return Child::Start(std::move(command), folder_ / "server.log");
}

int64_t Trials::FullMessage(int64_t sequences) const {
  return std::clamp<int64_t>(sequences / settings_.connections, 1, kMostInMessage);
}

Result<load::Report> Trials::Drive(
    const Child& server, int64_t sequences, int64_t batch, double seconds,
    const std::function<void(const load::Report&)>& each_second) const {
  const load::Load load{.model = kModel,
                        .sequences = sequences,
                        .batch = batch,
                        .replaced = 0.01,
                        .longer = 0.05,
                        .interval = load::Seconds(1.0 / kStepsPerSecond),
                        .duration = load::Seconds(seconds),
                        .stream = {.snapshot_steps = kStepsPerSecond}};
  const int64_t sharing = std::max<int64_t>(load.callers() / settings_.connections, 1);
  return load::Run(Client(server.address(), {.streams_per_connection = static_cast<int>(sharing)}),
                   load, each_second);
}

void Trials::Record(std::string_view trial, int64_t sequences, std::string_view figure,
                    double value) {
  std::println("{:<10}{:>8} sequences  {:<24}{:>12.6g}", trial, sequences, figure, value);
  std::fflush(stdout);
  csv_ += Format("{},{},{},{:.6g}\n", trial, sequences, figure, value);
}

Status Trials::RecordLatency(std::string_view trial, const load::Report& report) {
  std::println("on {} by {}", report.last.device(), report.last.kernel());
  for (const auto& [figure, share] : {std::pair("p50_ms", 0.5), {"p99_ms", 0.99}, {"max_ms", 1}}) {
    Record(trial, settings_.sequences, figure, report.latency.Quantile(share) * 1e3);
  }
  Record(trial, settings_.sequences, "queue_p99_ms", report.queue.Quantile(0.99) * 1e3);
  Record(trial, settings_.sequences, "compute_p99_ms", report.compute.Quantile(0.99) * 1e3);
  Record(trial, settings_.sequences, "batch_p50", report.batch_size.Quantile(0.5));
  return Answered(report);
}

Status Trials::Steady() {
  RONDO_ASSIGN(const auto server, StartServer());
  const int64_t sequences = settings_.sequences;
  RONDO_ASSIGN(const load::Report report,
               Drive(*server, sequences, FullMessage(sequences), settings_.seconds));
  return RecordLatency("steady", report);
}

// Doubles until a load is not held, and then halves the gap down to a tenth.
Result<int64_t> Trials::MostHeld(bool full_messages) const {
  RONDO_ASSIGN(const auto server, StartServer());
  int64_t held = 0, dropped = 0;
  int64_t sequences = std::max<int64_t>(settings_.sequences / (full_messages ? 1 : 20), 1);
  while (dropped == 0 || dropped - held > std::max<int64_t>(held / 10, 1)) {
    RONDO_ASSIGN(const load::Report report,
                 Drive(*server, sequences, full_messages ? FullMessage(sequences) : 1,
                       settings_.trial_seconds));
    const double p99_ms = report.latency.Quantile(0.99) * 1e3;
    std::println(stderr, "  {} sequences: p99 {:.2f} ms", sequences, p99_ms);
    (Answered(report) && p99_ms < settings_.p99_ms ? held : dropped) = sequences;
    sequences = dropped == 0 ? held * 2 : (held + dropped) / 2;
  }
  return held;
}

Status Trials::Capacity() {
  for (const bool full : {true, false}) {
    RONDO_ASSIGN(const int64_t held, MostHeld(full));
    Record("capacity", held, "sequences_to_a_call",
           full ? static_cast<double>(FullMessage(held)) : 1);
  }
  return {};
}

Status Trials::LoneStep() {
  RONDO_ASSIGN(const auto server, StartServer());
  RONDO_ASSIGN(const auto echo,
               Child::Start({"/proc/self/exe", Format("--echo={}", kOutputs * SizeOf(type_))},
                            folder_ / "echo.log"));
  RONDO_ASSIGN(const Tensor x, load::RandomTensor({1, kInputs}, type_));
  RONDO_ASSIGN(const LoneSteps times, TimeLoneSteps(server->address(), kModel, echo->address(), x));
  Record("step", 1, "step_us", times.step * 1e6);
  Record("step", 1, "unary_echo_us", times.unary_echo * 1e6);
  Record("step", 1, "stream_echo_us", times.stream_echo * 1e6);
  return {};
}

Status Trials::BesideBackward() {
  RONDO_ASSIGN(const auto server, StartServer());
  const int64_t steps = settings_.backward_steps;
  RONDO_ASSIGN(const Tensor x, load::RandomTensor({steps, 1, kInputs}, type_));
  RONDO_ASSIGN(const Tensor dy, load::RandomTensor({steps, 1, kOutputs}, type_));
  std::atomic<bool> enough = false;
  auto backward = std::async(std::launch::async, [&] {
    const Client client(server->address());
    Result<BackwardReply> reply;
    do {
      reply = client.Backward(kModel, {x.view()}, {dy.view()});
    } while (reply && !enough);
    return reply;
  });
  const int64_t sequences = settings_.sequences;
  const Result<load::Report> report =
      Drive(*server, sequences, FullMessage(sequences), settings_.trial_seconds * 2);
  enough = true;
  RONDO_ASSIGN(const BackwardReply last, backward.get());
  RONDO_TRY(report);
  Record("backward", sequences, "last_backward_s", last.execution.compute_seconds());
  return RecordLatency("backward", *report);
}

Status Trials::Memory() {
  for (const int64_t tenths : {1, 4, 7, 10}) {
    const int64_t sequences = std::max<int64_t>(settings_.sequences * tenths / 10, 1);
    RONDO_ASSIGN(const auto server, StartServer());
    std::vector<Result<Child::Memory>> samples;
    RONDO_TRY(Drive(*server, sequences, FullMessage(sequences), settings_.trial_seconds * 2 + 1,
                    [&](auto&) { samples.push_back(server->ReadMemory()); })
                  .and_then(Answered));
    for (const auto& [when, at] :
         {std::pair("halfway", samples.size() / 2), {"end", samples.size() - 1}}) {
      RONDO_ASSIGN(const Child::Memory memory, samples.at(at));
      Record("memory", sequences, Format("host_mib_{}", when), memory.host / kMiB);
      Record("memory", sequences, Format("device_mib_{}", when), memory.device / kMiB);
    }
  }
  return {};
}

}  // namespace rondo::bench

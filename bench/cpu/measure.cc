#include "bench/cpu/measure.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <ctime>
#include <functional>
#include <print>
#include <ranges>
#include <thread>

#include "base/format.h"
#include "bench/cpu/peers.h"
#include "kernels/accuracy.h"
#include "kernels/cpu/backend.h"
#include "kernels/testing/runner.h"

namespace rondo::bench {
namespace {

using testing::Problem;

constexpr std::string_view kColumns =
    "{:<17}{:<6}{:<8}{:>6}{:>7}{:>6}{:>6}{:>12}{:>12}{:>7}{:>6}  {}\n";

// Shorter runs are timed several in a row.
constexpr double kSampleMicroseconds = 4000;
// Long enough for the threads of the contender before to stop spinning.
constexpr std::chrono::milliseconds kRest(100);

class Rondo : public Contender {
 public:
  explicit Rondo(const Contest& contest)
      : pass_(contest.shape.pass),
        stack_(testing::ValueOf(
            Stack::Create(contest.memory, contest.problem.spec, contest.problem.weights))),
        runner_(stack_, contest.problem) {}

  void Run() override { runner_.Run({.pass = pass_}); }

  testing::Results RunForResults() override {
    runner_.Reset();
    Run();
    return testing::ValueOf(runner_.Download());
  }

  int64_t WorkingBytes() const override { return runner_.WorkingBytes(); }

 private:
  Pass pass_;
  Stack stack_;
  testing::Runner runner_;
};

// One thread is timed by its own clock, which leaves out other programs' turns on its core.
double Time(const std::function<void()>& work, int64_t runs, int threads) {
  const auto now = [&] {
    timespec time{};
    clock_gettime(threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  };
  const auto start = now();
  for (int64_t run = 0; run < runs; ++run) work();
  return std::chrono::duration<double, std::micro>(now() - start).count() / runs;
}

// The median microseconds of each work. They take turns, and short ones warm the caches first.
std::vector<double> Race(const std::vector<std::function<void()>>& works, int threads,
                         int repeats) {
  std::vector<std::vector<double>> times(works.size());
  for (auto [work, own] : std::views::zip(works, times)) own.push_back(Time(work, 1, threads));
  for (int round = 0; round < repeats; ++round) {
    for (auto [work, own] : std::views::zip(works, times)) {
      if (threads > 1) std::this_thread::sleep_for(kRest);
      const auto runs =
          static_cast<int64_t>(std::ceil(kSampleMicroseconds / std::ranges::min(own)));
      if (std::ranges::min(own) < 10 * kSampleMicroseconds) Time(work, runs, threads);
      own.push_back(Time(work, runs, threads));
    }
  }
  return times |
         std::views::transform([](auto& own) { return Median({own.begin() + 1, own.end()}); }) |
         std::ranges::to<std::vector>();
}

// The fastest valid time of a library, or nothing.
std::string TimeOf(const Row& row, std::string_view library) {
  double best = INFINITY;
  for (const auto& [name, timing] : row.peers) {
    if (name.starts_with(library) && timing.misses.empty()) {
      best = std::min(best, timing.microseconds);
    }
  }
  return std::isinf(best) ? "" : Format("{:.1f}", best);
}

void Print(const Row& row, double share) {
  const auto& [spec, batch, steps, ragged, pass, threads] = row.shape;
  const auto& [peer, best] = Fastest(row, true);
  std::print(kColumns, Name(spec.cell), NameOfPrecision(spec.precision), Name(pass),
             spec.input_size, spec.hidden_size, batch, steps,
             Format("{:.1f}", row.rondo.microseconds), Format("{:.1f}", best.microseconds),
             Format("{:.2f}", SpeedUp(row)), Format("{:.0f}%", 100 * share), peer);
  for (const auto& [name, timing] : row.peers) {
    if (timing.misses.empty()) continue;
    std::println("  {} takes {:.1f} us, but misses the bounds: {}", name, timing.microseconds,
                 timing.misses);
  }
  std::fflush(stdout);
}

// A ReLU's gradient takes its mask from the pass under test.
std::string Check(const Contest& contest, const testing::Results& got,
                  const testing::Results& want) {
  const auto& [memory, shape, problem] = contest;
  if (shape.spec.cell != Cell::kRnnRelu) return testing::Misses(got, want, shape.spec.precision);
  return testing::Misses(got,
                         problem.Assemble(shape.pass, problem.Solve(shape.pass, {&got.at("y"), 1})),
                         shape.spec.precision);
}

Result<Row> Measure(const Shape& shape, const Problem& problem, const testing::Results& want,
                    const CpuSettings& settings) {
  cpu::Backend backend({.threads = shape.threads});
  const cpu::InstructionSet& kernels = cpu::InstructionSets().front();
  const Contest contest{backend, shape, problem};
  Contenders contenders;
  contenders["rondo"] = std::make_unique<Rondo>(contest);
  if (settings.libxsmm) {
    AddLibxsmm(contest, contenders);
  } else {
    AddOneDnn(contest, contenders);
    AddOnnxRuntime(contest, contenders);
  }

  // The core's peak is measured in the same rounds, since its clock varies.
  std::vector<std::function<void()>> works;
  for (const auto& contender : contenders | std::views::values) {
    works.emplace_back([&] { contender->Run(); });
  }
  int64_t spun = 0;
  works.emplace_back([&] { spun = kernels.spin(1 << 24); });
  const std::vector<double> times = Race(works, shape.threads, settings.repeats);

  Row row{shape, kernels.name};
  for (const auto& [contender, time] : std::views::zip(contenders, times)) {
    const auto& [name, it] = contender;
    const std::string misses = Check(contest, it->RunForResults(), want);
    (name == "rondo" ? row.rondo : row.peers[name]) = Timing{time, misses, it->WorkingBytes()};
  }
  if (!row.rondo.misses.empty()) {
    return Fail(Code::kInternal, "Rondo misses the bounds: {}", row.rondo.misses);
  }
  if (row.peers.empty()) return Fail(Code::kUnimplemented, "no peer runs it");
  if (const auto& [name, timing] = Fastest(row, true); !timing.misses.empty()) {
    return Fail(Code::kUnimplemented, "no peer meets the bounds; {} has {}", name, timing.misses);
  }
  const double peak = static_cast<double>(shape.threads * spun) / times.back();
  const double share =
      MultiplyAdds(shape, shape.steps * shape.batch) / row.rondo.microseconds / peak;
  row.extras = {{"input", std::to_string(shape.spec.input_size)},
                {"peak_gflops", Format("{:.1f}", 2e-3 * peak)},
                {"share_of_peak", Format("{:.3f}", share)}};
  for (const std::string library : {"onednn", "onnxruntime", "libxsmm"}) {
    row.extras.emplace_back(library + "_us", TimeOf(row, library));
  }
  Print(row, share);
  return row;
}

}  // namespace

Result<std::vector<Row>> MeasureOnCpu(std::span<const Shape> shapes, const CpuSettings& settings) {
  std::println("{} x {}, {}, medians of {}", shapes[0].threads, cpu::InstructionSets().front().name,
               settings.libxsmm
                   ? "libxsmm " + LibxsmmVersion()
                   : Format("oneDNN {}, ONNX Runtime {}", OneDnnVersion(), OnnxRuntimeVersion()),
               settings.repeats);
  std::print(kColumns, "cell", "dtype", "pass", "input", "hidden", "batch", "steps", "rondo us",
             "peer us", "ratio", "peak", "peer");
  std::vector<Row> rows;
  for (const std::span<const Shape> group : GroupByProblem(shapes)) {
    // Each sequence's gradients take as much memory as the weights do twice.
    Problem problem = RandomProblem(group[0], group[0].spec.parameters() < 1 << 24 ? 7 : 3);
    for (reference::Inputs& in : problem.sequences) std::ranges::fill(in.dhn[0], 0);
    const std::vector<reference::Outputs> solved =
        problem.Solve(std::ranges::max(group, {}, &Shape::pass).pass);
    for (const Shape& shape : group) {
      Fit(problem, shape);
      Result<Row> row = Measure(shape, problem, problem.Assemble(shape.pass, solved), settings);
      if (!row) {
        return Fail(row.error().code, "{} {} {} at hidden {}, batch {}: {}", Name(shape.spec.cell),
                    NameOfPrecision(shape.spec.precision), Name(shape.pass), shape.spec.hidden_size,
                    shape.batch, row.error().message);
      }
      rows.push_back(*std::move(row));
    }
  }
  return rows;
}

std::string CpuSummary(std::span<const Row> rows) {
  std::map<std::string, std::vector<double>> groups;
  for (const Row& row : rows) {
    const Shape& shape = row.shape;
    const std::string_view batches = shape.batch == 1 ? ", batch 1" : ", larger batches";
    groups[Format("{} {}{}", NameOfPrecision(shape.spec.precision), Name(shape.pass),
                  shape.pass == Pass::kForward ? batches : "")]
        .push_back(SpeedUp(row));
  }
  return Summary(groups);
}

}  // namespace rondo::bench

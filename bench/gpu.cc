#include "bench/gpu.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <print>
#include <random>
#include <ranges>
#include <utility>

#include "base/format.h"
#include "bench/peers.h"
#include "kernels/accuracy.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/planner.h"

namespace rondo::bench {
namespace {

using testing::Problem;

constexpr int kWarmUps = 3;

cuda::Kernels KernelsOf(const Settings& settings) {
  return settings.portable ? cuda::Kernels::kPortable : cuda::Kernels::kAuto;
}

// A problem, and the reference's outputs for it, which serve every type, batch and pass.
struct Solved {
  Problem problem;
  std::vector<reference::Outputs> outputs;
};

Problem MakeProblem(const Shape& shape) {
  Problem problem = RandomProblem(shape);
  for (reference::Inputs& in : problem.sequences) {
    for (reference::Steps* state : {&in.h0, &in.c0, &in.dhn, &in.dcn}) {
      std::ranges::fill(*state | std::views::join, 0);
    }
  }
  return problem;
}

// The reference is slow, so it solves all problems at once.
std::vector<std::future<Solved>> StartSolving(const auto& groups) {
  std::vector<std::future<Solved>> pending;
  pending.reserve(groups.size());
  for (const auto group : groups) {
    pending.push_back(std::async(std::launch::async, [group] {
      Solved solved{MakeProblem(group.front())};
      solved.outputs = solved.problem.Solve(std::ranges::max(group, {}, &Shape::pass).pass);
      return solved;
    }));
  }
  return pending;
}

// cuBLAS's best in f16 and bf16, in multiply-adds a microsecond, on square matrices of random data.
Result<double> BestProductRate(cuda::Context& context, int repeats) {
  constexpr int64_t kLargest = 8192;
  std::minstd_rand random(kLargest);
  std::vector<float> values(kLargest * kLargest / 16);
  std::ranges::generate(values,
                        [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
  const Buffer some = context.Upload(values, {kLargest / 16, kLargest});
  double best = 0;
  for (const auto [type, size] : std::views::cartesian_product(
           std::array{DType::kF16, DType::kBF16}, std::array{kLargest / 2, kLargest})) {
    const Buffer factor = context.Allocate(type, {size, size});
    const Buffer product = context.Allocate(type, {size, size});
    for (int64_t row = 0; row < size; row += some.rows)
      context.Copy(some.Columns(0, size), factor.Rows(row, some.rows));
    std::vector<double> times(repeats);
    for (double& time : times) {
      RONDO_ASSIGN(time, context.Time([&] {
        context.Multiply(factor, factor, product, {.transpose_b = true});
      }));
    }
    best = std::max(best, static_cast<double>(size * size * size) / Median(times));
  }
  return best;
}

Result<Row> Measure(cuda::Context& context, const cudnn::Handle& handle, const Shape& shape,
                    Solved& solved, const Settings& settings) {
  Problem& problem = solved.problem;
  Fit(problem, shape);
  RONDO_ASSIGN(const Stack stack, Stack::Create(context, problem.spec, problem.weights));
  testing::Runner runner(stack, problem);
  const std::vector<Peer> peers =
      MakePeers(context, handle, problem, runner, shape.pass, settings.peer_states);

  // Rondo comes last.
  std::vector<std::vector<double>> times(peers.size() + 1);
  for (int round = -kWarmUps; round < settings.repeats; ++round) {
    runner.Reset();
    for (size_t i = 0; i < times.size(); ++i) {
      RONDO_ASSIGN(const double time, context.Time([&] {
        i < peers.size() ? peers[i].trial.Run() : runner.Run({.pass = shape.pass});
      }));
      if (round >= 0) times[i].push_back(time);
    }
  }

  const testing::Results want = problem.Assemble(shape.pass, solved.outputs);
  const auto check = [&](testing::Results got) {
    return std::async(
        [&, got = std::move(got)] { return testing::Misses(got, want, shape.spec.precision); });
  };
  std::vector<std::future<std::string>> misses;
  for (size_t i = 0; i < times.size(); ++i) {
    RONDO_ASSIGN(testing::Results got, i < peers.size() ? peers[i].Download() : runner.Download());
    misses.push_back(check(std::move(got)));
  }
  Row row{shape,
          std::string(stack.kernel(shape.pass, shape.batch, shape.steps)),
          {Median(times.back()), misses.back().get(), runner.WorkingBytes()}};
  for (const auto& [peer, peer_times, peer_misses] : std::views::zip(peers, times, misses)) {
    const cudnn::Rnn::Plan& plan = peer.trial.plan();
    row.peers[peer.name] = {Median(peer_times), peer_misses.get(),
                            static_cast<int64_t>(plan.workspace_bytes + plan.reserve_bytes)};
  }
  if (std::ranges::none_of(row.peers, [](auto& peer) { return peer.second.misses.empty(); })) {
    return Fail(Code::kUnimplemented, "cuDNN has no algorithm within the bounds for {} {}",
                Name(shape.spec.precision), Name(shape.spec.cell));
  }
  return row;
}

// A plan whose last warm-up takes longer than `hopeless` is not repeated.
Result<double> TimePlan(cuda::Context& context, testing::Runner& runner, Pass pass, int repeats,
                        double hopeless) {
  std::vector<double> times;
  for (int round = -kWarmUps; round < repeats; ++round) {
    runner.Reset();
    RONDO_ASSIGN(const double time, context.Time([&] { runner.Run({.pass = pass}); }));
    if (round == -1 && time > hopeless) return time;
    if (round >= 0) times.push_back(time);
  }
  return Median(times);
}

// Varies the plan of the shape's last pass, and takes the first for any pass before it.
Status ComparePlans(std::span<const Shape> shapes, const Settings& settings) {
  size_t rank = 0;
  Pass varied = Pass::kForward;
  std::string described;
  const auto choose = [&](Pass pass, std::span<const cuda::Plan> plans) -> size_t {
    if (pass != varied || rank >= plans.size()) return 0;
    described = plans[rank].Describe();
    return rank;
  };
  RONDO_ASSIGN(const std::unique_ptr<Backend> backend,
               cuda::Open({.kernels = KernelsOf(settings), .choose_plan = choose}));
  for (const Shape& shape : shapes) {
    Problem problem = MakeProblem(shape);
    Fit(problem, shape);
    RONDO_ASSIGN(const Stack stack, Stack::Create(*backend, problem.spec, problem.weights));
    testing::Runner runner(stack, problem);
    varied = shape.pass;
    double best = INFINITY;
    for (rank = 0; std::cmp_less(rank, settings.plans); ++rank) {
      described.clear();
      RONDO_ASSIGN(const double time, TimePlan(static_cast<cuda::Context&>(*backend), runner,
                                               shape.pass, settings.repeats, 1.5 * best));
      if (described.empty()) break;
      best = std::min(best, time);
      std::println("{} {} {} {} {}: {:.1f} us, {}", Name(shape.spec.cell),
                   NameOfPrecision(shape.spec.precision), Name(shape.pass), shape.spec.hidden_size,
                   shape.batch, time, described);
    }
  }
  return {};
}

}  // namespace

Result<std::vector<Row>> MeasureOnGpu(std::span<const Shape> shapes, const Settings& settings) {
  std::vector<Row> rows;
  if (settings.plans > 0) return ComparePlans(shapes, settings).transform([&] { return rows; });
  RONDO_ASSIGN(const std::unique_ptr<Backend> backend,
               cuda::Open({.kernels = KernelsOf(settings)}));
  auto& context = static_cast<cuda::Context&>(*backend);
  RONDO_ASSIGN(const cudnn::Handle handle, cudnn::Handle::Create(context.stream()));
  RONDO_ASSIGN(const std::string version, cudnn::Version());
  const std::vector<std::span<const Shape>> groups = GroupByProblem(shapes);
  std::vector<std::future<Solved>> pending = StartSolving(groups);
  // Busy processors would delay launches, which count.
  std::ranges::for_each(pending, &std::future<Solved>::wait);
  RONDO_ASSIGN(const double best_rate, BestProductRate(context, settings.repeats));
  std::print("{}, cuDNN {}, medians of {}; a share is of cuBLAS's best, {:.0f} TFLOP/s\n{}",
             context.traits().description, version, settings.repeats, 2e-6 * best_rate, Heading());
  for (auto [group, future] : std::views::zip(groups, pending)) {
    Solved solved = future.get();
    for (const Shape& shape : group) {
      RONDO_ASSIGN(Row row, Measure(context, handle, shape, solved, settings));
      const double share = MultiplyAdds(shape, solved.problem.MakePacking().tokens()) /
                           row.rondo.microseconds / best_rate;
      row.extras = {{"cublas_tflops", Format("{:.0f}", 2e-6 * best_rate)},
                    {"share_of_cublas", Format("{:.3f}", share)}};
      std::print("{}", Line(row, share));
      std::fflush(stdout);
      if (!row.rondo.misses.empty()) {
        return Fail(Code::kInternal, "Rondo misses the bounds on that shape: {}", row.rondo.misses);
      }
      rows.push_back(row);
    }
  }
  return rows;
}

}  // namespace rondo::bench

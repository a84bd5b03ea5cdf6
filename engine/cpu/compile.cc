#include "engine/cpu/compile.h"

#include <algorithm>
#include <utility>

#include "engine/cpu/steps.h"

namespace rondo::engine::cpu {
namespace {

// The multiply-adds that repay waking another thread.
constexpr int64_t kWorkPerThread = 1 << 20;

struct CpuCode final : ProgramCode {
  CpuCode(Plan own, const rondo::cpu::Backend& backend, bool may_tile)
      : plan(std::move(own)),
        kernels(StepKernelsFor(backend.instruction_set().panel_width)),
        routines(MakeRoutines(plan, kernels.width, may_tile)),
        threads(backend.workers().count()) {
    for (const Step& step : plan.steps) {
      reports.push_back({step.Text(), BytesOf(plan, step)});
      work = std::min(work + step.Work(), kWorkPerThread);
    }
    plan.steps.clear();  // With the weights as they were before packing.
  }

  // A tile takes about as long as a third of its rows do alone.
  bool PrefersTile(int64_t rows) const { return routines.tiles && 3 * rows >= kernels.width; }

  Needs needs() const override {
    const int64_t width = routines.tiles ? kernels.width : 1;
    return {routines.weight_bytes, routines.tiles ? 0 : 4 * routines.scratch_words,
            routines.tiles ? 4 * routines.scratch_words * width : 0, width * threads};
  }

  std::unique_ptr<Program> Load(Backend& backend) const override;

  Plan plan;
  StepKernels kernels;
  Routines routines;
  int threads;
  int64_t work = 1;  // Of one row, up to a thread's worth.
  std::vector<KernelReport> reports;
};

class CpuProgram final : public Program {
 public:
  CpuProgram(rondo::cpu::Backend& backend, const CpuCode& code)
      : backend_(backend), code_(code), values_(code.threads * ValuesPerThread()) {}

  Resumable Run(const Launch& launch) override {
    const int64_t wanted = std::clamp<int64_t>(
        launch.rows * launch.steps * code_.work / kWorkPerThread, 1, code_.threads);
    int64_t share = DivideUp(launch.rows, wanted);
    const int64_t width = code_.PrefersTile(share) ? code_.kernels.width : 1;
    share = DivideUp(share, width) * width;
    const int64_t tasks = DivideUp(launch.rows, share),
                  registers = code_.routines.registers * kRegisterWords;
    const Buffer memory = backend_.Allocate(
        DType::kF32,
        {tasks, rondo::cpu::OddLines(registers + code_.routines.scratch_words * width)});
    if (!backend_.ok()) co_return;
    std::vector<double> seconds(launch.reports ? code_.reports.size() : 0);
    std::vector<Share> shares;
    shares.reserve(tasks);
    for (int64_t index = 0; index < tasks; ++index) {
      shares.push_back({{code_.routines, launch, index * share, 0, memory.row(index),
                         values_.data() + index * ValuesPerThread(), memory.row(index) + registers,
                         index == 0 && launch.reports ? seconds.data() : nullptr},
                        std::min((index + 1) * share, launch.rows)});
    }
    while (!Resume(shares)) co_yield {};
    for (size_t index = 0; index < seconds.size(); ++index) {
      launch.reports->emplace_back(code_.reports[index]).seconds = seconds[index];
    }
  }

 private:
  // One thread's rows: from its task's first up to `end`.
  struct alignas(rondo::cpu::kCacheLine) Share {
    bool done() const { return task.first >= end; }

    Task task;
    int64_t end = 0;
    Cursor cursor;
  };

  // With a gap, so that no two threads write one cache line.
  int64_t ValuesPerThread() const { return code_.routines.most_operations + 16; }

  // Until the turn's end. Returns whether all are done.
  bool Resume(std::span<Share> shares) const {
    const rondo::cpu::FlushDenormals flush;
    for (Share& share : shares) share.task.turn_end = Turn::end();
    backend_.workers().Run(static_cast<int>(shares.size()),
                           [&](int index) { Resume(shares[index]); });
    return std::ranges::all_of(shares, &Share::done);
  }

  void Resume(Share& share) const {
    for (Task& task = share.task; !share.done(); task.first += task.count) {
      const bool tile = code_.PrefersTile(share.end - task.first);
      task.count = tile ? std::min(code_.kernels.width, share.end - task.first) : 1;
      if (!(tile ? code_.kernels.run_tile : code_.kernels.run_row)(task, share.cursor)) return;
    }
  }

  rondo::cpu::Backend& backend_;
  const CpuCode& code_;
  std::vector<const void*> values_;
};

std::unique_ptr<Program> CpuCode::Load(Backend& backend) const {
  return std::make_unique<CpuProgram>(static_cast<rondo::cpu::Backend&>(backend), *this);
}

}  // namespace

Result<std::unique_ptr<const ProgramCode>> Compile(const graph::Graph& graph,
                                                   const rondo::cpu::Backend& backend, bool one_row,
                                                   std::vector<Error>& faults) {
  RONDO_ASSIGN(Plan plan,
               MakePlan(graph, {.sums_on_scratch = !one_row, .reads_outputs = one_row}, faults));
  // A scan does too little with each value to repay turning it into a tile.
  return std::make_unique<CpuCode>(std::move(plan), backend, !one_row && graph.states.empty());
}

}  // namespace rondo::engine::cpu

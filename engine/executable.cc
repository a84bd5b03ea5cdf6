#include "engine/executable.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/format.h"
#include "engine/execution.h"

namespace rondo::engine {
namespace {

using std::ranges::elements_of;

// From this many steps on, running them at once repays the stages that it adds, unless those are
// more.
constexpr int64_t kLeastLiftedSteps = 8;
// On the CPU, so many rows fill a step's tiles. More stages than this then only move values about.
constexpr int64_t kLeastRowsForTiles = 16, kMostStagesForTiles = 16;

class LoadedGraph final : public Executable {
 public:
  LoadedGraph(Backend& backend, std::shared_ptr<const Compiled> compiled)
      : backend_(backend),
        compiled_(std::move(compiled)),
        step_(backend, compiled_->step, compiled_->precision) {
    if (compiled_->steps) steps_.emplace(backend, *compiled_->steps, compiled_->precision);
  }

  Resumable Load() override {
    co_yield elements_of(step_.Load());
    if (steps_) co_yield elements_of(steps_->Load());
  }

  Resumable Run(std::span<Row> rows, StateTable& states) override {
    StateTable::Lease lease(states);
    std::vector<Sequence> sequences = Begin(rows, lease, /*least_steps=*/0);
    const int32_t idle_row = lease.Spare();
    lease.Prepare();
    for (std::span rest = sequences; !rest.empty() && rest[0].row->steps > 0 && backend_.ok();) {
      if (rest.size() < sequences.size()) co_yield {};
      Stages& stages = StagesFor(rest);
      Execution execution(backend_, *compiled_, stages, states, Take(stages, rest), idle_row);
      co_yield elements_of(execution.Run());
    }
    Finish(sequences, lease);
  }

  double Time(std::span<Row> rows, StateTable& states, int64_t calls) override {
    double seconds = 0;
    RunToEnd(Time(rows, states, calls, nullptr, seconds));
    return seconds;
  }

  Resumable Explain(int64_t streams, std::string& text) override {
    int64_t largest = 0;
    for (const int32_t input : compiled_->inputs) {
      largest = std::max(largest, compiled_->step.tensors[input].size);
    }
    const std::string zeros(largest, '\0');
    const std::vector inputs(compiled_->inputs.size(), Steps<const char>{zeros.data(), DType::kU8});
    std::vector rows(std::clamp<int64_t>(streams, 1, compiled_->step.window_tokens),
                     Row{1, inputs});
    StateTable states(backend_, compiled_->state_ports);
    // The first runs of a size also capture a GPU's graph.
    std::array<double, 6> runs{};
    for (double& run : runs) {
      co_yield elements_of(Time(rows, states, 1, nullptr, run));
      co_yield {};
    }
    const double seconds = std::ranges::min(runs);
    std::vector<KernelReport> reports;
    co_yield elements_of(Time(rows, states, 1, &reports, runs[0]));
    text += compiled_->listing;
    text += Format("\nOne step of {} streams takes {:.1f} us on {}. {}\n\n{:>10} {:>10}  kernel\n",
                   rows.size(), seconds * 1e6, backend_.traits().name,
                   compiled_->states.empty() || steps_ ? "The steps of a chunk run together."
                                                       : "The steps of a chunk run in turn.",
                   "us", "KiB");
    for (const KernelReport& report : reports) {
      text += Format("{:10.1f} {:10.1f}  {}\n", report.seconds * 1e6,
                     static_cast<double>(report.bytes) / 1024, report.text);
    }
  }

 private:
  // By falling length. Each gets the banks that so many steps need, at least.
  std::vector<Sequence> Begin(std::span<Row> rows, StateTable::Lease& lease, int64_t least_steps) {
    std::vector<Sequence> sequences;
    sequences.reserve(rows.size());
    for (Row& row : rows) {
      Sequence& sequence = sequences.emplace_back(&row, lease.First(row.state));
      sequence.last = sequence.first;
      for (int64_t bank = 0; bank < std::min<int64_t>(std::max(row.steps, least_steps), 2);
           ++bank) {
        sequence.banks[bank] = lease.Spare();
      }
    }
    const auto steps = [](const Sequence& sequence) { return sequence.row->steps; };
    if (!std::ranges::is_sorted(sequences, std::greater(), steps)) {
      std::ranges::stable_sort(sequences, std::greater(), steps);
    }
    return sequences;
  }

  Stages& StagesFor(std::span<const Sequence> sequences) {
    if (!steps_) return step_;
    const int64_t stages = std::ssize(steps_->schedule().stages);
    const bool fills_tiles = compiled_->on_host && std::ssize(sequences) >= kLeastRowsForTiles;
    if (fills_tiles && stages > kMostStagesForTiles) return step_;
    return sequences[0].row->steps >= std::max(kLeastLiftedSteps, stages) ? *steps_ : step_;
  }

  // Takes those from the front that run together.
  static std::span<Sequence> Take(const Stages& stages, std::span<Sequence>& rest) {
    int64_t count = std::min(std::ssize(rest), stages.schedule().window_tokens);
    while (rest[count - 1].row->steps == 0) --count;
    return std::exchange(rest, rest.subspan(count)).first(count);
  }

  void Finish(std::span<const Sequence> sequences, StateTable::Lease& lease) {
    std::vector<int32_t> exported;
    std::vector<char*> places;
    for (const Sequence& sequence : sequences) {
      if (sequence.row->state.exported == nullptr) continue;
      exported.push_back(sequence.last);
      places.push_back(sequence.row->state.exported);
    }
    if (backend_.ok()) lease.Export(exported, places);
    backend_.Wait();
    if (!backend_.ok()) return;
    for (const Sequence& sequence : sequences) {
      const Row& row = *sequence.row;
      if (row.status && row.state.to != StateTable::kNoSlot)
        lease.Commit(row.state.to, sequence.last);
    }
  }

  Resumable Time(std::span<Row> rows, StateTable& states, int64_t calls,
                 std::vector<KernelReport>* reports, double& seconds) {
    StateTable::Lease lease(states);
    std::vector<Sequence> sequences = Begin(rows, lease, /*least_steps=*/2);
    const int32_t idle_row = lease.Spare();
    lease.Prepare();
    for (std::span rest = sequences; !rest.empty() && rest[0].row->steps > 0 && backend_.ok();) {
      Stages& stages = StagesFor(rest);
      Execution execution(backend_, *compiled_, stages, states, Take(stages, rest), idle_row);
      co_yield elements_of(execution.Time(calls, reports, seconds));
    }
  }

  Backend& backend_;
  std::shared_ptr<const Compiled> compiled_;
  Stages step_;
  std::optional<Stages> steps_;
};

}  // namespace

std::unique_ptr<Executable> MakeExecutable(Backend& backend,
                                           std::shared_ptr<const Compiled> compiled) {
  return std::make_unique<LoadedGraph>(backend, std::move(compiled));
}

}  // namespace rondo::engine

// The stages of a schedule on a back end.
#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "engine/compiled.h"
#include "kernels/packing.h"
#include "kernels/stack.h"

namespace rondo::engine {

// What some stages run on. Tokens are in the packed layout.
struct StageArguments {
  int64_t tokens = 0;
  const Window* window = nullptr;       // How they form sequences, where states are carried.
  std::span<const PortMemory> tensors;  // Those that are no state have no gaps.
  int32_t* faults = nullptr;
  bool recurs = false;
  std::vector<KernelReport>* reports = nullptr;
};

// Its work is operations of the back end. That and the schedule outlive it.
class Stages {
 public:
  Stages(Backend& backend, const CompiledSchedule& schedule, DType precision)
      : backend_(backend), schedule_(schedule), precision_(precision) {}

  const CompiledSchedule& schedule() const { return schedule_; }

  // Comes first.
  Resumable Load();

  // The arguments' tensors may move in a pause.
  Resumable Run(const StageArguments& arguments);
  // Where states are carried, these come before the first Run and after the last. Their tokens
  // are the sequences.
  void Open(const StageArguments& arguments) {
    if (schedule_.opening) RunToEnd(RunProgram(*schedule_.opening, *opening_, arguments));
  }
  void Close(const StageArguments& arguments) {
    if (schedule_.closing) RunToEnd(RunProgram(*schedule_.closing, *closing_, arguments));
  }

 private:
  // Nothing for a delay.
  using Loaded = std::variant<std::monostate, std::unique_ptr<Program>, Stack>;

  std::unique_ptr<Program> LoadProgram(const CompiledStage& stage);
  Resumable RunProgram(const CompiledStage& stage, Program& program,
                       const StageArguments& arguments);
  Resumable RunLayer(const CompiledStage& stage, const Stack& stack,
                     const StageArguments& arguments);
  Resumable RunScan(const CompiledStage& stage, Program& program, const StageArguments& arguments);
  void RunDelay(const CompiledStage& stage, const StageArguments& arguments);

  Backend& backend_;
  const CompiledSchedule& schedule_;
  DType precision_;
  std::vector<Loaded> loaded_;
  std::unique_ptr<Program> opening_, closing_;
  std::vector<PortMemory> ports_;
};

// Runs `work`, and adds the seconds that the back end takes for it, without the pauses.
Resumable Timed(Backend& backend, Resumable work, double& seconds);

}  // namespace rondo::engine

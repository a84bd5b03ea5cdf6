#include <algorithm>
#include <utility>

#include "base/format.h"
#include "engine/back_ends.h"
#include "engine/compiled.h"
#include "engine/faults.h"
#include "graph/passes.h"

namespace rondo::engine {
namespace {

using graph::Schedule;

constexpr int64_t kWindowBytes = int64_t{256} << 20;
constexpr int64_t kMostWindowTokens = 1 << 15;
constexpr size_t kMostListedBytes = 1 << 20;

Status CheckFits(int64_t bytes, const Backend& backend) {
  if (bytes <= backend.pool().limit()) return {};
  return Fail(Code::kResourceExhausted,
              "one call of these sizes needs {} MiB; the limit is {} MiB (--max-device-bytes)",
              bytes >> 20, backend.pool().limit() >> 20);
}

// Of any value or axis. Compiling makes tables of about that size.
int64_t LargestSize(const graph::Graph& graph) {
  int64_t largest = 0;
  for (const graph::Port& port : graph.outputs) largest = std::max(largest, Elements(port.shape));
  for (const graph::Node& node : graph.nodes) {
    const auto* loop = node.as<graph::Loop>();
    largest = std::max({largest, node.size, loop ? LargestSize(*loop->body) : 0});
    for (const graph::View& operand : node.operands) {
      for (const graph::Layout& axis : operand.axes) largest = std::max(largest, axis.size());
    }
  }
  return largest;
}

class Compiler {
 public:
  Compiler(const Backend& backend, const CompileOptions& options, int64_t work, Compiled& compiled)
      : backend_(backend), options_(options), work_(work), compiled_(compiled) {}

  Result<CompiledSchedule> Run(const Schedule& schedule) && {
    CompiledSchedule own{schedule.tensors};
    for (const Schedule::Stage& stage : schedule.stages) {
      RONDO_ASSIGN(own.stages.emplace_back(), CompileStage(stage));
    }
    if (schedule.opening && schedule.closing) {
      RONDO_ASSIGN(own.opening, CompileStage(*schedule.opening));
      RONDO_ASSIGN(own.closing, CompileStage(*schedule.closing));
    }
    int64_t token_bytes = std::max<int64_t>(needs_.row_bytes, 1);
    for (const Schedule::Tensor& tensor : own.tensors) {
      token_bytes += tensor.size * SizeOf(tensor.type);
    }
    RONDO_TRY(CheckFits(token_bytes + needs_.weight_bytes + needs_.fixed_bytes, backend_));
    compiled_.bytes += needs_.weight_bytes;
    const int64_t by_time = backend_.traits().window_work / work_ / needs_.least_rows;
    const int64_t by_memory = std::min(kWindowBytes, backend_.pool().limit() / 8) / token_bytes;
    own.window_tokens =
        std::clamp<int64_t>(std::min(std::max<int64_t>(by_time, 1) * needs_.least_rows, by_memory),
                            1, kMostWindowTokens);
    return own;
  }

 private:
  Result<CompiledStage> CompileStage(const Schedule::Stage& stage) {
    CompiledStage own{Schedule::Delay(), stage.reads, stage.writes};
    if (const auto* layer = std::get_if<Schedule::Layer>(&stage.work)) {
      own.work = *layer;
      const graph::Recurrence& recurrence = layer->recurrence;
      // As they are, and packed for each pass.
      needs_.weight_bytes +=
          3 * SizeOf(DType::kF32) * std::ssize(*recurrence.weights) * recurrence.spec.parameters();
    }
    if (const auto* graph = std::get_if<graph::Graph>(&stage.work)) {
      RONDO_ASSIGN(own.work, CodeOf(*graph));
    }
    if (const auto* scan = std::get_if<Schedule::Scan>(&stage.work)) {
      RONDO_ASSIGN(own.work.emplace<CompiledStage::Scan>().code, CodeOf(scan->cell));
    }
    return own;
  }

  Result<std::unique_ptr<const ProgramCode>> CodeOf(const graph::Graph& graph) {
    RONDO_ASSIGN(std::unique_ptr<const ProgramCode> code,
                 CompileProgram(graph, backend_, options_, compiled_.faults));
    const ProgramCode::Needs needs = code->needs();
    needs_.weight_bytes += needs.weight_bytes;
    needs_.row_bytes = std::max(needs_.row_bytes, needs.row_bytes);
    needs_.fixed_bytes = std::max(needs_.fixed_bytes, needs.fixed_bytes);
    needs_.least_rows = std::max(needs_.least_rows, needs.least_rows);
    return code;
  }

  const Backend& backend_;
  const CompileOptions& options_;
  int64_t work_;
  Compiled& compiled_;
  ProgramCode::Needs needs_;
};

// It has its own copy of the weights. Where it does not fit, chunks run step by step.
void AddSteps(const Schedule& steps, const Backend& backend, const CompileOptions& options,
              int64_t work, Compiled& compiled) {
  const int64_t bytes = compiled.bytes;
  if (bytes > backend.pool().limit() / 4) return;
  if (Result<CompiledSchedule> own = Compiler(backend, options, work, compiled).Run(steps)) {
    compiled.steps = *std::move(own);
  } else {
    compiled.bytes = bytes;
  }
}

void SortPorts(const graph::Graph& graph, Compiled& compiled) {
  const auto inputs = static_cast<int32_t>(graph.inputs.size());
  for (const graph::State& state : graph.states) {
    compiled.state_ports.push_back(graph.inputs[state.input]);
    compiled.states.push_back(state.input);
    compiled.next_states.push_back(inputs + state.output);
  }
  for (int32_t tensor = 0; tensor < inputs + std::ssize(graph.outputs); ++tensor) {
    const bool input = tensor < inputs;
    if (std::ranges::contains(input ? compiled.states : compiled.next_states, tensor)) continue;
    (input ? compiled.inputs : compiled.outputs).push_back(tensor);
  }
}

std::string List(const Schedule& schedule) {
  std::string text;
  for (const Schedule::Stage& stage : schedule.stages) {
    if (const auto* graph = std::get_if<graph::Graph>(&stage.work)) text += Print(*graph);
    if (const auto* layer = std::get_if<Schedule::Layer>(&stage.work)) {
      text += Format("{} of {} over {} steps\n", Name(layer->recurrence.spec.cell),
                     layer->recurrence.spec.hidden_size, layer->steps);
    }
  }
  if (text.size() > kMostListedBytes)
    text.replace(text.rfind('\n', kMostListedBytes), -1, "\n...\n");
  return text;
}

}  // namespace

int64_t BytesOf(const Compiled& compiled) { return compiled.bytes + std::ssize(compiled.listing); }

bool HasFaults(const Compiled& compiled) { return !compiled.faults.empty(); }

Result<std::shared_ptr<const Compiled>> Compile(const graph::Graph& graph, const Backend& backend,
                                                const CompileOptions& options) {
  const bool int8 = options.precision == DType::kI8;
  CompileOptions of_programs = options;  // Only the recurrent kernels have int8.
  if (int8) of_programs.precision = DType::kF32;
  const graph::WideLayers wide = int8 ? graph::WideLayers::kAll : graph::WideLayers::kLong;
  RONDO_TRY(CheckFits(LargestSize(graph) * SizeOf(DType::kI64), backend));
  auto compiled = std::make_shared<Compiled>();
  compiled->precision = options.precision;
  compiled->on_host = IsOnHost(backend);
  SortPorts(graph, *compiled);
  const int64_t work = Work(graph);
  const graph::Graph lifted = LiftLoops(graph, LiftedElements(backend));
  RONDO_ASSIGN(const Schedule step, ScheduleStep(lifted, wide));
  RONDO_ASSIGN(compiled->step, Compiler(backend, of_programs, work, *compiled).Run(step));
  RONDO_ASSIGN(const std::optional<Schedule> steps, ScheduleSteps(lifted, wide));
  if (steps) AddSteps(*steps, backend, of_programs, work, *compiled);
  compiled->listing = List(step);
  return compiled;
}

}  // namespace rondo::engine

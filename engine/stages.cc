#include "engine/stages.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <utility>

#include "base/format.h"
#include "kernels/turn.h"

namespace rondo::engine {
namespace {

using graph::Schedule;
using std::ranges::elements_of;

Matrix MatrixOf(const PortMemory& tensor, int64_t rows, int64_t columns) {
  return {tensor.data, DType::kF32, rows, columns};
}

// Row i of one matrix stands for row `order[i]` of another.
class Reordering {
 public:
  Reordering(Backend& backend, std::span<const int32_t> order) : backend_(backend) {
    if (!std::ranges::is_sorted(order)) order_ = backend.Upload(order);
  }

  // `from` itself, where no row moves.
  Matrix Gather(const Matrix& from, Buffer& holder) const {
    return order_.empty() ? from : GatherCopy(from, holder);
  }
  Matrix GatherCopy(const Matrix& from, Buffer& holder) const {
    holder = backend_.Allocate(DType::kF32, {from.rows, from.columns});
    backend_.Copy(from, holder, {.from_rows = order_});
    return holder;
  }
  void Scatter(const Matrix& from, const Matrix& to) const {
    backend_.Copy(from, to, {.to_rows = order_});
  }

 private:
  Backend& backend_;
  Buffer order_;
};

// From a layer's packed tokens to the rows of x [token, the layer's step, the layer's batch].
std::vector<int32_t> TokenOrder(const Schedule::Layer& layer, const Packing& packing,
                                const Window* window) {
  std::vector<int32_t> order(packing.tokens());
  for (int64_t sequence = 0; sequence < packing.batch(); ++sequence) {
    for (int64_t step = 0; step < packing.length(sequence); ++step) {
      const int64_t token =
          (window ? window->offset(step / layer.steps) : 0) + sequence / layer.batch;
      order[packing.token(sequence, step)] = static_cast<int32_t>(
          (token * layer.steps + step % layer.steps) * layer.batch + sequence % layer.batch);
    }
  }
  return order;
}

// From [direction, row, batch] to [row, direction, batch].
std::vector<int32_t> StateOrder(int64_t ways, int64_t rows, int64_t batch) {
  std::vector<int32_t> order(ways * rows * batch);
  for (int64_t at = 0; at < std::ssize(order); ++at) {
    order[at] =
        static_cast<int32_t>((at / batch % rows * ways + at / batch / rows) * batch + at % batch);
  }
  return order;
}

}  // namespace

std::unique_ptr<Program> Stages::LoadProgram(const CompiledStage& stage) {
  return std::get<std::unique_ptr<const ProgramCode>>(stage.work)->Load(backend_);
}

Resumable Stages::Load() {
  for (const CompiledStage& stage : schedule_.stages) {
    if (!backend_.ok()) co_return;
    if (const auto* layer = std::get_if<Schedule::Layer>(&stage.work)) {
      StackSpec spec{layer->recurrence.spec, 1, std::ssize(*layer->recurrence.weights)};
      const bool stays_exact = precision_ == DType::kI8 && !IsWide(layer->recurrence);
      spec.precision = stays_exact ? DType::kF32 : precision_;
      Result<Stack> stack = Stack::Create(backend_, spec, *layer->recurrence.weights);
      if (!backend_.Record(stack.transform([](auto&) {}))) co_return;
      loaded_.emplace_back(*std::move(stack));
    } else if (std::holds_alternative<Schedule::Delay>(stage.work)) {
      loaded_.emplace_back();
    } else if (const auto* scan = std::get_if<CompiledStage::Scan>(&stage.work)) {
      loaded_.emplace_back(scan->code->Load(backend_));
    } else {
      loaded_.emplace_back(LoadProgram(stage));
    }
    co_yield {};
  }
  if (!schedule_.opening || !schedule_.closing) co_return;
  opening_ = LoadProgram(*schedule_.opening);
  closing_ = LoadProgram(*schedule_.closing);
}

Resumable Stages::Run(const StageArguments& arguments) {
  for (size_t index = 0; index < loaded_.size() && backend_.ok(); ++index) {
    if (index > 0 && Turn::IsOver()) co_yield {};
    const CompiledStage& stage = schedule_.stages[index];
    if (const auto* program = std::get_if<std::unique_ptr<Program>>(&loaded_[index])) {
      const bool scans = std::holds_alternative<CompiledStage::Scan>(stage.work);
      const auto run = scans ? &Stages::RunScan : &Stages::RunProgram;
      co_yield elements_of((this->*run)(stage, **program, arguments));
    } else if (const auto* stack = std::get_if<Stack>(&loaded_[index])) {
      if (arguments.reports == nullptr) {
        co_yield elements_of(RunLayer(stage, *stack, arguments));
        continue;
      }
      double seconds = 0;
      co_yield elements_of(Timed(backend_, RunLayer(stage, *stack, arguments), seconds));
      const StackSpec& spec = stack->spec();
      arguments.reports->push_back(
          {Format("{} of {} on the recurrent kernels", Name(spec.cell), spec.hidden_size),
           spec.count() * spec.parameters() * SizeOf(DType::kF32), seconds});
    } else {
      RunDelay(stage, arguments);
    }
  }
}

Resumable Stages::RunProgram(const CompiledStage& stage, Program& program,
                             const StageArguments& arguments) {
  if (!backend_.ok()) co_return;
  const auto ports = [&] {
    ports_.clear();
    for (const auto* tensors : {&stage.reads, &stage.writes}) {
      for (const int32_t tensor : *tensors) ports_.push_back(arguments.tensors[tensor]);
    }
    return std::span(ports_);
  };
  Launch launch{arguments.tokens, ports(), arguments.faults, arguments.recurs, arguments.reports};
  for (const Pause pause : program.Run(launch)) {
    co_yield pause;
    launch.ports = ports();
  }
}

// A packing keeps sequences of falling lengths in their order, so their ranks are their numbers.
Resumable Stages::RunLayer(const CompiledStage& stage, const Stack& stack,
                           const StageArguments& arguments) {
  const auto& layer = std::get<Schedule::Layer>(stage.work);
  const StackSpec& spec = stack.spec();
  const bool carried = schedule_.tensors[stage.reads[1]].carried;
  const Window* window = carried ? arguments.window : nullptr;
  std::vector<int64_t> lengths;
  for (const int32_t steps : window ? window->Lengths() : std::vector(arguments.tokens, 1)) {
    lengths.insert(lengths.end(), layer.batch, steps * layer.steps);
  }
  const Packing packing(lengths);
  const auto tensor = [&](int32_t id, int64_t rows, int64_t columns) {
    return MatrixOf(arguments.tensors[id], rows, columns);
  };
  const Reordering tokens(backend_, TokenOrder(layer, packing, window));
  const Reordering states(backend_,
                          StateOrder(spec.directions, packing.batch() / layer.batch, layer.batch));
  const int64_t state_rows = spec.directions * packing.batch();
  Buffer x;
  std::array<Buffer, 2> held;
  std::array<Matrix, 2> state = {Matrix{.rows = state_rows}, Matrix{.rows = state_rows}};
  for (size_t index = 1; index < stage.reads.size(); ++index) {
    const Matrix first = tensor(stage.reads[index], state_rows, spec.hidden_size);
    state[index - 1] = carried ? first : states.GatherCopy(first, held[index - 1]);
  }
  StackPass pass(stack, packing, {});
  co_yield elements_of(
      pass.Forward(tokens.Gather(tensor(stage.reads[0], packing.tokens(), spec.input_size), x),
                   {state[0], state[1]}));
  if (!backend_.ok()) co_return;
  tokens.Scatter(pass.y(), tensor(stage.writes[0], packing.tokens(), spec.output_size()));
  for (size_t index = 1; index < stage.writes.size(); ++index) {
    states.Scatter(state[index - 1], tensor(stage.writes[index], state_rows, spec.hidden_size));
  }
}

// One launch takes the steps until a sequence ends. The next begins from what that one wrote last.
Resumable Stages::RunScan(const CompiledStage& stage, Program& program,
                          const StageArguments& arguments) {
  const Window& window = *arguments.window;
  const auto at = [&](int32_t tensor, int64_t step) -> PortMemory {
    const PortMemory& all = arguments.tensors[tensor];
    return {static_cast<float*>(all.data) + window.offset(step) * all.stride, all.stride};
  };
  for (int64_t first = 0, end = 0; first < window.steps() && backend_.ok(); first = end) {
    while (end < window.steps() && window.batch(end) == window.batch(first)) ++end;
    std::vector<PortMemory> ports;
    ports.reserve(stage.reads.size() + stage.writes.size());
    for (size_t index = 0; index < stage.reads.size(); ++index) {
      const bool goes_on = index < stage.writes.size() && first > 0;
      ports.push_back(goes_on ? at(stage.writes[index], first - 1) : at(stage.reads[index], first));
    }
    for (const int32_t tensor : stage.writes) ports.push_back(at(tensor, first));
    const Launch launch{.rows = window.batch(first),
                        .ports = ports,
                        .faults = arguments.faults,
                        .steps = end - first};
    co_yield elements_of(program.Run(launch));
  }
}

void Stages::RunDelay(const CompiledStage& stage, const StageArguments& arguments) {
  const Window& window = *arguments.window;
  const int64_t words = arguments.tensors[stage.reads[0]].stride, rows = window.batch();
  const Matrix values = MatrixOf(arguments.tensors[stage.reads[0]], window.tokens(), words);
  const Matrix carried = MatrixOf(arguments.tensors[stage.reads[1]], rows, words);
  std::vector<int32_t> before, last(rows);
  for (int64_t step = 0; step < window.steps(); ++step) {
    if (step > 0) before.insert(before.end(), last.begin(), last.begin() + window.batch(step));
    std::iota(last.begin(), last.begin() + window.batch(step), window.offset(step));
  }
  for (const int32_t tensor : stage.writes) {
    const Matrix delayed = MatrixOf(arguments.tensors[tensor], window.tokens(), words);
    backend_.Copy(carried, delayed.Rows(0, rows));
    backend_.Copy(values, delayed.Rows(rows, std::ssize(before)),
                  {.from_rows = backend_.Upload(before)});
  }
  backend_.Copy(values, carried, {.from_rows = backend_.Upload(last)});
}

Resumable Timed(Backend& backend, Resumable work, double& seconds) {
  auto began = Turn::Clock::now();
  const auto stop = [&] {
    backend.Wait();
    seconds += std::chrono::duration<double>(Turn::Clock::now() - began).count();
  };
  for (const Pause pause : work) {
    stop();
    co_yield pause;
    began = Turn::Clock::now();
  }
  stop();
}

}  // namespace rondo::engine

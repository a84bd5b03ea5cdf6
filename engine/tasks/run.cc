#include "engine/tasks/run.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "engine/tasks/operations.h"
#include "kernels/turn.h"

namespace rondo::engine {
namespace {

using graph::Tasks;
using std::ranges::elements_of;

// A GPU runs behind its thread, which waits for it this often to see whether the turn is over.
constexpr int64_t kPassesInFlight = 8;

Resumable Load(Backend& backend, const Tasks& tasks, std::span<const CompiledTasks::Code> code,
               std::vector<LoadedTasks::Task>& loaded) {
  loaded.resize(code.size());
  for (size_t index = 0; index < code.size() && backend.ok(); ++index) {
    if (Turn::IsOver()) co_yield {};
    if (code[index].program) loaded[index].program = code[index].program->Load(backend);
    if (const auto* loop = std::get_if<Tasks::Repeated>(&tasks.tasks[index].work))
      co_yield elements_of(Load(backend, *loop->body, code[index].body, loaded[index].body));
  }
}

int64_t WordsOf(const Tasks::Tensor& tensor, int64_t elements) {
  return elements * SizeOf(tensor.type) / 4;
}

// Whether a later task takes the gradient of that recurrence.
bool IsDifferentiated(const Tasks& tasks, const Tasks::Task& layer) {
  return layer.writes.contains(0) && std::ranges::any_of(tasks.tasks, [&](const Tasks::Task& task) {
           return std::holds_alternative<graph::RecurrenceGradient>(task.work) &&
                  task.reads[0].node == layer.writes.at(0);
         });
}

}  // namespace

Resumable LoadedTasks::Load(LayerCache& layers) {
  co_yield elements_of(engine::Load(backend, compiled->tasks, compiled->code, tasks));
  int64_t place = 0;
  for (auto [task, loaded] : std::views::zip(compiled->tasks.tasks, tasks)) {
    const auto* layer = std::get_if<graph::TrainedRecurrence>(&task.work);
    if (layer == nullptr || !backend.ok()) continue;
    StackSpec spec{layer->spec, 1, task.reads[1].axes[0].size()};
    spec.precision = compiled->precision;
    co_yield elements_of(layers.Find(backend, spec, place++, loaded.layer));
  }
}

TaskRun::TaskRun(std::shared_ptr<const LoadedTasks> loaded)
    : loaded_(std::move(loaded)),
      backend_(loaded_->backend),
      tasks_(loaded_->compiled->tasks),
      tensors_(tasks_.tensors.size()),
      fault_(backend_.Zeros({loaded_->compiled->faults.empty() ? 0 : 1, 1})) {}

bool TaskRun::Reads(size_t port) const {
  const auto tensor = static_cast<graph::NodeId>(port);
  return std::ranges::contains(tasks_.outputs, tensor) ||
         std::ranges::any_of(tasks_.tasks, [&](const Tasks::Task& task) {
           return std::ranges::contains(task.frees, tensor);
         });
}

Resumable TaskRun::RunFirstPart() {
  return Run({tasks_, loaded_->tasks, tensors_}, 0, tasks_.first_part);
}

Resumable TaskRun::RunSecondPart() {
  return Run({tasks_, loaded_->tasks, tensors_}, tasks_.first_part, tasks_.tasks.size());
}

Status TaskRun::Fault() const {
  int32_t fault = 0;
  if (!fault_.empty()) backend_.Download(fault_, &fault);
  if (fault == 0) return {};
  return std::unexpected(loaded_->compiled->faults[fault - 1]);
}

Resumable TaskRun::Run(Frame frame, size_t first, size_t end) {
  for (size_t index = first; index < end; ++index) {
    if (Turn::IsOver()) co_yield {};
    Tensors results;
    if (backend_.ok()) co_yield elements_of(RunTask(frame, index, results));
    if (!backend_.ok()) co_return;
    const Tasks::Task& task = frame.tasks.tasks[index];
    for (const auto& [result, tensor] : task.writes)
      frame.tensors[tensor] = std::move(results[result]);
    for (const graph::NodeId tensor : task.frees) frame.tensors[tensor] = {};
  }
}

Resumable TaskRun::RunTask(const Frame& frame, size_t index, Tensors& results) {
  const Tasks::Task& task = frame.tasks.tasks[index];
  const LoadedTasks::Task& loaded = frame.loaded[index];
  if (std::holds_alternative<Tasks::Repeated>(task.work)) {
    co_yield elements_of(RunLoop(frame, index, results));
    co_return;
  }
  const bool product = std::holds_alternative<graph::MatrixProduct>(task.work);
  Tensors reads;
  for (const graph::View& view : task.reads) {
    const Tasks::Tensor& tensor = frame.tasks.tensors[view.node];
    const DeviceTensor& whole = frame.tensors[view.node];
    reads.push_back(
        product ? whole : whole.Part(WordsOf(tensor, view.offset), WordsOf(tensor, view.size())));
  }
  if (loaded.layer) {
    const Pass last = IsDifferentiated(frame.tasks, task) ? Pass::kBackward : Pass::kForward;
    const auto pass = std::make_shared<RecurrencePass>(loaded.layer, std::move(reads), last);
    co_yield elements_of(pass->Forward(results));
    co_return;
  }
  if (const auto* gradient = std::get_if<graph::RecurrenceGradient>(&task.work)) {
    auto& pass = *static_cast<RecurrencePass*>(reads[0].owner.get());
    co_yield elements_of(pass.Backward(std::span(reads).subspan(1), gradient->of_weights, results));
    co_return;
  }
  for (const graph::NodeId written : task.writes | std::views::values) {
    const Tasks::Tensor& tensor = frame.tasks.tensors[written];
    results.push_back(DeviceTensor::Allocate(backend_, tensor.type, tensor.size));
  }
  if (!backend_.ok()) co_return;
  if (loaded.program) {
    co_yield elements_of(RunProgram(*loaded.program, reads, results, !frame.in_loop));
  } else if (product) {
    co_yield elements_of(RunMatrixProduct(backend_, task.reads, reads[0], reads[1], results[0]));
  } else {
    co_yield elements_of(RunScatter(backend_, reads[0], reads[1], results[0]));
  }
}

Resumable TaskRun::RunProgram(Program& program, const Tensors& reads, const Tensors& results,
                              bool recurs) {
  std::vector<PortMemory> ports;
  for (const Tensors* side : {&reads, &results}) {
    for (const DeviceTensor& tensor : *side) ports.push_back({tensor.words.data});
  }
  const Launch launch{1, ports, static_cast<int32_t*>(fault_.data), recurs};
  co_yield elements_of(program.Run(launch));
}

Resumable TaskRun::RunLoop(const Frame& frame, size_t index, Tensors& results) {
  const Tasks::Task& task = frame.tasks.tasks[index];
  const auto& [count, carried, body] = std::get<Tasks::Repeated>(task.work);
  const auto slice = [&](const graph::View& view, int64_t offset) {
    const Tasks::Tensor& tensor = frame.tasks.tensors[view.node];
    return frame.tensors[view.node].Part(WordsOf(tensor, view.offset + offset),
                                         WordsOf(tensor, view.axes.back().size()));
  };
  results.resize(body->outputs.size());
  for (int32_t port = 0; port < carried; ++port) results[port] = slice(task.reads[port], 0);
  for (const auto& [port, written] : task.writes) {
    const Tasks::Tensor& tensor = frame.tasks.tensors[written];
    if (port >= carried) results[port] = DeviceTensor::Allocate(backend_, tensor.type, tensor.size);
  }
  for (int64_t pass = 0; pass < count && backend_.ok(); ++pass) {
    if (pass % kPassesInFlight == kPassesInFlight - 1 && Turn::IsLimited()) backend_.Wait();
    Tensors tensors(body->tensors.size());
    for (const auto [port, view] : std::views::enumerate(task.reads))
      tensors[port] =
          port < carried ? std::move(results[port]) : slice(view, view.axes[0].At(pass));
    co_yield elements_of(
        Run({*body, frame.loaded[index].body, tensors, true}, 0, body->tasks.size()));
    for (const auto [port, output] : std::views::enumerate(body->outputs)) {
      const Matrix& own = tensors[output].words;
      if (port < carried) {
        results[port] = tensors[output];
      } else if (results[port].owner) {
        CopyWords(backend_, own, results[port].words.Columns(pass * own.columns, own.columns));
      }
    }
  }
}

}  // namespace rondo::engine

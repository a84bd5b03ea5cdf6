#include "server/model/graph/shape_cache.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/host_memory.h"
#include "base/text.h"
#include "server/model/graph/step_graph.h"

namespace rondo {
namespace {

constexpr size_t kFewestSteps = 2, kMostSteps = 128;
constexpr int64_t kMostBytes = int64_t{1} << 30;
constexpr int64_t kLeastCompileBytes = int64_t{64} << 20;

bool IsOpen(const Port& port) { return std::ranges::contains(port.shape, kAnySize); }

}  // namespace

ShapeCache::ShapeCache(const Backend& backend, const Model& model)
    : backend_(backend),
      model_(model),
      source_(std::get<GraphSource>(model.computation)),
      has_open_sizes_(std::ranges::any_of(model.signature.inputs, IsOpen)),
      room_(std::min(backend.pool().limit() / 8, kMostBytes)) {}

Status ShapeCache::CompileKnown() {
  const bool sizes_vary = has_open_sizes_ && model_.signature.states.empty();
  RONDO_ASSIGN(known_, Compile(source_.known_shapes, 1, sizes_vary));
  return {};
}

// A sequence's steps are many and alike, and so are worth kernels of their own.
bool ShapeCache::SizesVary(const Call& call) const {
  return has_open_sizes_ && call.leading.empty() && call.stream_rows.empty();
}

std::shared_ptr<CompiledStep> ShapeCache::Find(const Call& call) {
  const auto has_shapes = [&](const CompiledStep& step) {
    return step.shapes == call.step_shapes && step.state_batch == call.state_batch;
  };
  if (call.step_shapes.empty() || has_shapes(*known_)) return known_;
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(recent_, [&](const auto& step) {
    return has_shapes(*step) && (SizesVary(call) || !step->sizes_vary);
  });
  if (found == recent_.end()) return nullptr;
  recent_.splice(recent_.begin(), recent_, found);
  return *found;
}

Result<std::shared_ptr<CompiledStep>> ShapeCache::FindOrCompile(const Call& call) {
  if (std::shared_ptr<CompiledStep> found = Find(call)) return found;
  Result<std::shared_ptr<CompiledStep>> step =
      Compile(call.step_shapes, call.state_batch, SizesVary(call));
  if (!step) {
    return Fail(step.error().code, "model {} cannot take inputs of {}: {}", Quoted(model_.name),
                Abridged(call.step_shapes | std::views::transform(ShapeText)),
                step.error().message);
  }
  std::list<std::shared_ptr<CompiledStep>> oldest;  // They are freed outside the lock.
  const std::scoped_lock lock(mutex_);
  recent_.push_front(*step);
  int64_t bytes = 0;
  for (const auto& kept : recent_) bytes += engine::BytesOf(*kept->compiled);
  while (recent_.size() > kFewestSteps && (recent_.size() > kMostSteps || bytes > room_)) {
    bytes -= engine::BytesOf(*recent_.back()->compiled);
    oldest.splice(oldest.end(), recent_, std::prev(recent_.end()));
  }
  return step;
}

Result<std::shared_ptr<CompiledStep>> ShapeCache::Compile(const std::vector<Shape>& shapes,
                                                          int64_t state_batch,
                                                          bool sizes_vary) const {
  return Metered(std::max(backend_.pool().limit(), kLeastCompileBytes), "--max-device-bytes",
                 [&] { return CompileUnmetered(shapes, state_batch, sizes_vary); });
}

Result<std::shared_ptr<CompiledStep>> ShapeCache::CompileUnmetered(const std::vector<Shape>& shapes,
                                                                   int64_t state_batch,
                                                                   bool sizes_vary) const {
  RONDO_ASSIGN(const graph::Graph graph,
               StepGraph(source_.import, model_.signature, shapes, state_batch));
  auto step = std::make_shared<CompiledStep>();
  step->shapes = shapes;
  step->state_batch = state_batch;
  step->sizes_vary = sizes_vary;
  RONDO_ASSIGN(step->compiled, engine::Compile(graph, backend_, {model_.precision, sizes_vary}));
  for (const auto& [listed, port] : std::views::zip(model_.signature.outputs, graph.outputs))
    step->outputs.push_back({listed.name, port.type, port.shape});
  step->work = std::max<int64_t>(graph::Work(graph), 1);
  return step;
}

}  // namespace rondo

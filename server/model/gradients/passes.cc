#include "server/model/gradients/passes.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "base/text.h"

namespace rondo {
namespace {

using engine::DeviceTensor;
using std::ranges::elements_of;

constexpr size_t kFewestKept = 2, kMostKept = 32;
// Past so many sizes, generated kernels take them as arguments, and so are compiled once.
constexpr size_t kMostFixedSizes = 2;
constexpr int64_t kMostBytes = int64_t{1} << 30, kLeastCompileBytes = int64_t{64} << 20;

// What a call's reply takes of its run's outputs.
struct Part {
  std::string name;
  DType type = DType::kF32;
  Shape shape;
  size_t output = 0;
  graph::Type held = graph::Type::kFloat;
  int64_t first = 0;
};

std::vector<Part> PartsOfReply(const GraphPass& pass, const CompiledPass& compiled,
                               const FlatLayout& layout) {
  std::vector<Part> parts;
  const auto add = [&](const std::string& name, size_t output, const Shape& shape, int64_t first) {
    const DType own = compiled.outputs[output].type;
    if (!name.empty())
      parts.push_back({name, IsFloat(own) ? pass.reply_type.value_or(own) : own, shape, output,
                       graph::TypeOf(own), first});
  };
  for (size_t output = 0; output < pass.reply_names.size(); ++output)
    add(pass.reply_names[output], output, compiled.outputs[output].shape, 0);
  size_t output = compiled.first_part;
  for (size_t input = 0; input < pass.inputs.size(); ++input) {
    if (compiled.shape.wanted[input])
      add(pass.gradient_names[input], output++, pass.inputs[input].shape, 0);
  }
  for (const auto& [name, place] :
       std::views::zip(pass.gradient_names | std::views::drop(pass.inputs.size()),
                       layout.places | std::views::values)) {
    add(name, output, place.shape, place.first);
  }
  return parts;
}

}  // namespace

Status CheckSeeds(const Model& model, const GraphPass& pass, const CompiledPass& compiled) {
  for (const auto& [name, seed, port] :
       std::views::zip(pass.output_names, pass.seeds, compiled.outputs)) {
    if (seed && !IsFloat(port.type))
      return Invalid("output {} is {}, and so takes no gradient", Quoted(name), Name(port.type));
    RONDO_TRY(CheckFloats(model,
                          pass.shape.as_y && name == "y" ? "dy" : "the gradient at " + Quoted(name),
                          seed, port.shape, "the shape of that output"));
  }
  return {};
}

DeviceTensor& PassRun::seed(size_t output) {
  size_t port = compiled->inputs.size();
  for (size_t later = output; later < compiled->shape.seeded.size(); ++later)
    port -= compiled->shape.seeded[later] && IsFloat(compiled->outputs[later].type) ? 1 : 0;
  return tasks.input(port);
}

std::shared_ptr<CompiledPass> GraphPasses::Find(const PassShape& shape) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(recent_, shape, &CompiledPass::shape);
  if (found == recent_.end()) return nullptr;
  recent_.splice(recent_.begin(), recent_, found);
  return *found;
}

Result<bool> GraphPasses::Ready(Call& call) {
  std::shared_ptr<CompiledPass> compiled = Find(call.graph_pass->shape);
  if (!compiled) return false;
  RONDO_TRY(Attach(std::move(compiled), call));
  return true;
}

Status GraphPasses::Prepare(Call& call) {
  const PassShape& shape = call.graph_pass->shape;
  if (std::shared_ptr<CompiledPass> found = Find(shape)) return Attach(std::move(found), call);
  std::unique_lock lock(mutex_);
  std::set<std::tuple<std::vector<Shape>, Shape, int64_t>> sizes = {
      {shape.inputs, shape.leading, shape.steps}};
  for (const auto& kept : recent_)
    sizes.emplace(kept->shape.inputs, kept->shape.leading, kept->shape.steps);
  lock.unlock();
  const int64_t limit = backend_.pool().limit();
  const auto compiled = Metered(std::max(limit, kLeastCompileBytes), "--max-device-bytes",
                                [&] { return Compile(shape, sizes.size() > kMostFixedSizes); });
  if (!compiled) {
    return Fail(compiled.error().code, "model {} cannot take inputs of {}: {}", Quoted(model_.name),
                Abridged(shape.inputs | std::views::transform(ShapeText)),
                compiled.error().message);
  }
  std::list<std::shared_ptr<CompiledPass>> oldest;  // They are freed outside the lock.
  lock.lock();
  recent_.push_front(*compiled);
  int64_t bytes = 0;
  for (const auto& kept : recent_) bytes += kept->tasks->bytes;
  while (recent_.size() > kFewestKept &&
         (recent_.size() > kMostKept || bytes > std::min(limit / 8, kMostBytes))) {
    bytes -= recent_.back()->tasks->bytes;
    oldest.splice(oldest.end(), recent_, std::prev(recent_.end()));
  }
  lock.unlock();
  return Attach(*compiled, call);
}

Result<std::shared_ptr<CompiledPass>> GraphPasses::Compile(const PassShape& shape,
                                                           bool sizes_vary) const {
  RONDO_ASSIGN(const PassGraph pass, MakePassGraph(model_, shape, layout_));
  auto compiled = std::make_shared<CompiledPass>();
  RONDO_ASSIGN(compiled->tasks, engine::CompileTasks(pass.graph, pass.first_part, backend_,
                                                     {precision_, sizes_vary}));
  compiled->shape = shape;
  compiled->inputs = pass.graph.inputs;
  compiled->outputs = pass.graph.outputs;
  compiled->first_part = pass.first_part;
  compiled->reached = pass.reached;
  compiled->work = pass.work;
  return compiled;
}

Status GraphPasses::Attach(std::shared_ptr<CompiledPass> compiled, Call& call) const {
  const GraphPass& pass = *call.graph_pass;
  RONDO_TRY(CheckSeeds(model_, pass, *compiled));
  int64_t bytes = 0;
  for (const Part& part : PartsOfReply(pass, *compiled, layout_))
    bytes += Elements(part.shape) * SizeOf(part.type) + std::ssize(part.name);
  RONDO_TRY(CheckReplyBytes(bytes, {.message_bytes = call.reply_limit}));
  call.bytes += std::max<int64_t>(bytes - call.ReplyBytes(), 0);
  call.work = std::max<int64_t>(compiled->work / call.tokens, 1);
  call.preparation = std::move(compiled);
  return {};
}

Resumable GraphPasses::Load(std::shared_ptr<const CompiledPass> compiled,
                            std::shared_ptr<engine::LoadedTasks>& loaded) {
  for (const auto& [known, tasks] : loaded_) {
    if (known.lock() == compiled) loaded = tasks;
  }
  if (loaded) co_return;
  loaded = std::make_shared<engine::LoadedTasks>(backend_, compiled->tasks);
  co_yield elements_of(loaded->Load(layers_));
  loaded_.remove_if([](const auto& at) { return at.first.expired(); });
  if (backend_.ok()) loaded_.emplace_back(compiled, loaded);
}

Resumable GraphPasses::Forward(const Call& call, Matrix weights, std::unique_ptr<PassRun>& run) {
  const auto compiled = std::static_pointer_cast<const CompiledPass>(call.preparation);
  std::shared_ptr<engine::LoadedTasks> loaded;
  co_yield elements_of(Load(compiled, loaded));
  run = std::make_unique<PassRun>(compiled, loaded);
  const GraphPass& pass = *call.graph_pass;
  const auto longest =
      static_cast<int64_t>(std::ranges::max_element(call.lengths) - call.lengths.begin());
  const std::array own = {Tensor::FromIntegers({call.batch()}, call.lengths),
                          Tensor::FromIntegers({1}, std::array{longest}),
                          Tensor::FromFloats({}, std::array{static_cast<float>(pass.key >> 8)})};
  std::vector<TensorView> inputs = pass.inputs;
  for (const Tensor& tensor : own) inputs.push_back(tensor.view());
  for (size_t port = 0; port < inputs.size(); ++port) {
    if (!run->tasks.Reads(port)) continue;
    co_yield elements_of(engine::Upload(backend_, inputs[port],
                                        graph::TypeOf(compiled->inputs[port].type),
                                        run->tasks.input(port)));
  }
  run->tasks.input(inputs.size()) = {{weights.data, DType::kF32, 1, layout_.size}};
  co_yield elements_of(run->tasks.RunFirstPart());
}

Resumable GraphPasses::Backward(const Call& call, PassRun& run) {
  for (const auto [output, seed] : std::views::enumerate(call.graph_pass->seeds)) {
    if (seed)
      co_yield elements_of(engine::Upload(backend_, *seed, graph::Type::kFloat, run.seed(output)));
  }
  co_yield elements_of(run.tasks.RunSecondPart());
}

Resumable GraphPasses::Answer(const Call& call, const PassRun& run, Reply& reply) {
  if (const Status sound = run.tasks.Fault(); !sound) {
    reply.failed_rows.emplace_back(0, sound.error());
    co_return;
  }
  for (const Part& part : PartsOfReply(*call.graph_pass, *run.compiled, layout_)) {
    Tensor& to = reply.tensors[part.name] = Tensor::Zeros(part.type, part.shape);
    const DeviceTensor& from = run.tasks.output(part.output);
    const int64_t words = Elements(part.shape) * SizeOf(part.held) / 4;
    if (part.first + words <= from.words.columns)
      co_yield elements_of(engine::Download(backend_, from.Part(part.first, words), part.held, to));
  }
}

}  // namespace rondo

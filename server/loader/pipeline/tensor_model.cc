// A pipeline of tensors as a graph, which is joined anew for each set of its inputs' shapes.
#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/loader/model_hash.h"
#include "server/loader/onnx/graph_source.h"
#include "server/loader/pipeline/kinds.h"
#include "server/loader/pipeline/tensor_plan.h"
#include "server/loader/triton/interface.h"
#include "server/model/first_states.h"
#include "server/model/graph/step_graph.h"

namespace rondo::pipeline {
namespace {

// As GraphSource and Differentiable have the graph of a file.
graph::Graph GraphOf(const TensorPlan& plan, std::span<const Shape> shapes, bool for_gradients) {
  const Signature& signature = plan.signature;
  Emitter b(for_gradients);
  std::vector<Value> inputs, states;
  for (const auto& [port, shape] : std::views::zip(signature.inputs, shapes))
    inputs.push_back(b.AddInput({port.name, port.type, shape}));
  states.reserve(signature.states.size());
  for (const StatePort& state : signature.states)
    states.push_back(b.AddInput({state.name, state.type, state.shape}));
  std::map<std::string, Value> weights;
  Context context{b};
  if (for_gradients) {
    for (const auto& [name, weight] : plan.weights)
      weights[name] = b.AddInput({name, DType::kF32, weight.shape});
    context.weights = &weights;
    context.key = b.AddInput({"key", DType::kF32, {}});
  }
  const std::vector<Value> outputs = plan.Build(context, std::move(inputs), states);
  for (const auto& [port, value] : std::views::zip(signature.outputs, outputs))
    b.AddOutput(port.name, port.type, value);
  for (const auto& [state, next] : std::views::zip(signature.states, states))
    b.AddOutput(state.name, state.type, next);
  return std::move(b).Finish();
}

// Names are no part of it.
std::string HashOf(const TensorPlan& plan, DType precision) {
  std::string text = Format("pipeline of tensors {}\n", Name(precision));
  for (const Port& input : plan.signature.inputs) text += ShapeText(input.shape) + "\n";
  for (const TensorPlan::Step& step : plan.steps) {
    text += step.stage.identity;
    for (const size_t tensor : step.takes) text += Format(" %{}", tensor);
    text += '\n';
  }
  for (const size_t tensor : plan.gives) text += Format("output %{}\n", tensor);
  return HashOfParts(std::array{std::string_view(text)});
}

// Gives the source its known shapes, and returns the graph at those.
Result<graph::Graph> TryShapes(const Signature& signature, GraphSource& source) {
  std::optional<Error> first;
  for (std::vector<Shape>& shapes : onnx::ShapesToTry(signature)) {
    source.known_shapes = std::move(shapes);
    Result<graph::Graph> step = StepGraph(source.import, signature, source.known_shapes, 1);
    if (step || step.error().code != Code::kInvalidArgument) return step;
    if (!first) first = step.error();
  }
  return std::unexpected(first.value_or(Error()));
}

}  // namespace

Result<Model> BuildOfTensors(const v1::ModelConfig& config, Members members, DType precision) {
  RONDO_ASSIGN(TensorPlan planned,
               graph::Catching([&] { return TensorPlan::Of(config, members); }));
  planned.signature.first_state = ConfiguredFirstState(planned.signature);
  const auto plan = std::make_shared<const TensorPlan>(std::move(planned));
  const auto import = [plan](std::span<const Shape> shapes, bool for_gradients) {
    return graph::Catching([&] { return GraphOf(*plan, shapes, for_gradients); });
  };
  GraphSource source{std::bind_back(import, false)};
  source.fallback.run = [](auto&&...) -> Result<std::vector<Tensor>> {
    return Fail(Code::kUnimplemented, "a pipeline has no fallback");
  };
  RONDO_ASSIGN(const graph::Graph step, TryShapes(plan->signature, source));
  RONDO_ASSIGN(TritonInterface triton, InterfaceOf(config.triton(), plan->signature));
  std::ranges::copy(plan->controls, std::back_inserter(triton.controls));

  Model model = Model::Of(plan->signature, std::move(source), HashOf(*plan, precision));
  model.work = std::max<int64_t>(graph::Work(step), 1);
  model.expects_sequences = !plan->signature.states.empty();
  const auto listed = [](const auto& at) { return Format("{} version {}", at->name, at->version); };
  model.engine_reason = "it is a pipeline of " + Abridged(members | std::views::transform(listed));
  model.triton = std::make_shared<const TritonInterface>(std::move(triton));
  model.differentiable = std::make_shared<const Differentiable>(Differentiable{
      .import = [import](auto shapes, bool /*training*/) { return import(shapes, true); },
      .weights = plan->weights});
  return model;
}

}  // namespace rondo::pipeline

// A pipeline of audio as the graph of one step, and for gradients that of a whole recording.
#include <algorithm>
#include <array>
#include <ranges>

#include "base/format.h"
#include "server/loader/model_hash.h"
#include "server/loader/pipeline/kinds.h"
#include "server/loader/pipeline/plan.h"
#include "server/model/first_states.h"
#include "server/model/graph/step_graph.h"

namespace rondo {
namespace {

using graph::Value;
using pipeline::Emitter;
using pipeline::Plan;

// It makes the graphs of a pipeline. Immutable.
struct Graphs {
  // Of one step: the audio and the states, to the outputs and the next states.
  graph::Graph Step() const {
    Emitter b(/*for_gradients=*/false);
    const Value audio = b.AddInput({Pipeline::kInput, DType::kF32, {plan.frame}});
    std::vector<Value> now;
    now.reserve(states.size());
    for (const StatePort& state : states)
      now.push_back(b.AddInput({state.name, state.type, state.shape}));
    const std::vector<Value> values = plan.Build({b}, audio, now);
    for (const auto& [output, value] : std::views::zip(pipeline->outputs, values))
      b.AddOutput(output.name, DType::kF32, value);
    for (const auto& [state, next] : std::views::zip(states, now))
      b.AddOutput(state.name, state.type, next);
    return std::move(b).Finish();
  }

  // Of a whole recording and the silence that flushes it, as Differentiable has it.
  graph::Graph Recording(int64_t samples) const {
    Emitter b(/*for_gradients=*/true);
    const Value audio = b.AddInput({Pipeline::kInput, DType::kF32, {samples}});
    std::map<std::string, Value> given;
    for (const auto& [name, weight] : weights)
      given[name] = b.AddInput({name, DType::kF32, weight.shape});
    const pipeline::Context context{b, &given, b.AddInput({"key", DType::kF32, {}})};
    const int64_t steps = pipeline->StepsFor(samples, samples);
    const Value frames = b.Reshape(b.Extract(audio, 0, 0, steps * plan.frame), {steps, plan.frame});
    const std::vector<Value> results =
        b.Repeat(steps, FirstStates(b), {&frames, 1}, [&](auto now, auto slices) {
          std::vector<Value> next(now.begin(), now.end());
          const std::vector<Value> values = plan.Build(context, slices[0], next);
          next.insert(next.end(), values.begin(), values.end());
          return next;
        });
    for (const auto& [output, stacked] :
         std::views::zip(pipeline->outputs, results | std::views::drop(states.size()))) {
      const Value rows = b.Regroup(stacked, 0, 2, {stacked.size() / output.width});
      b.AddOutput(output.name, DType::kF32,
                  output.audio ? b.Slice(b.At(rows, 1, 0), 0, output.timing.lag, samples)
                               : b.Slice(rows, 0, 0, pipeline->RowsFor(output, samples)));
    }
    return std::move(b).Finish();
  }

  std::vector<Value> FirstStates(Emitter& b) const {
    std::vector<Value> first;
    for (const StatePort& state : states) {
      std::vector<double> values = state.first;
      values.resize(Elements(state.shape));
      first.push_back(graph::TypeOf(state.type) == graph::Type::kFloat
                          ? pipeline::Constant(b, state.shape, values)
                          : b.Integers(state.shape, {values.begin(), values.end()}));
    }
    return first;
  }

  Plan plan;
  std::shared_ptr<const Pipeline> pipeline;
  std::vector<StatePort> states;
  std::map<std::string, Differentiable::Weight> weights;
};

Pipeline Describe(const Plan& plan) {
  Pipeline pipeline{plan.signals[0].timing.rate, plan.frame};
  pipeline.signature.inputs = {{Pipeline::kInput, DType::kF32, {kAnySize}}};
  for (const auto& [name, index] : plan.outputs) {
    const pipeline::Signal& signal = plan.signals[index];
    pipeline.outputs.push_back({name, signal.is_audio(), signal.width, signal.timing});
    pipeline.signature.outputs.push_back(
        {name, DType::kF32, signal.is_audio() ? Shape{kAnySize} : Shape{kAnySize, signal.width}});
  }
  return pipeline;
}

Graphs GraphsOf(Plan plan) {
  Graphs graphs{.pipeline = std::make_shared<const Pipeline>(Describe(plan))};
  for (const Plan::Step& step : plan.steps) {
    graphs.weights.insert(step.stage.weights.begin(), step.stage.weights.end());
    for (StatePort state : step.stage.states) {
      state.name = Format("{}: {}", step.origin, state.name);
      graphs.states.push_back(std::move(state));
    }
  }
  // Only a model with a state has sequences.
  if (graphs.states.empty()) graphs.states = {pipeline::ZeroState({1})};
  graphs.plan = std::move(plan);
  return graphs;
}

Signature StepSignature(const Graphs& graphs) {
  const Pipeline& pipeline = *graphs.pipeline;
  Signature signature{.inputs = {{Pipeline::kInput, DType::kF32, {pipeline.frame}}},
                      .states = graphs.states,
                      .input_size = pipeline.frame,
                      .frame = pipeline.frame};
  for (const Pipeline::Output& output : pipeline.outputs) {
    signature.outputs.push_back(
        {output.name, DType::kF32, {pipeline.RowsInStep(output), output.width}});
    signature.output_size += pipeline.RowsInStep(output) * output.width;
  }
  signature.first_state = ConfiguredFirstState(signature);
  return signature;
}

// Names are no part of it.
std::string HashOfPlan(const Plan& plan, DType precision) {
  std::string text = Format("pipeline {} {}\n", plan.signals[0].timing.rate, Name(precision));
  for (const Plan::Step& step : plan.steps) {
    text += step.stage.identity;
    for (const size_t signal : step.takes) text += Format(" %{}", signal);
    text += '\n';
  }
  for (const size_t signal : plan.outputs | std::views::values)
    text += Format("output %{}\n", signal);
  return HashOfParts(std::array{std::string_view(text)});
}

}  // namespace

Result<Model> pipeline::BuildOfAudio(const v1::ModelConfig& config, Members members,
                                     DType precision) {
  RONDO_ASSIGN(Plan plan, graph::Catching([&] { return Plan::Of(config, members); }));
  const auto graphs = std::make_shared<const Graphs>(GraphsOf(std::move(plan)));

  const Signature signature = StepSignature(*graphs);
  const GraphSource source{
      [graphs](auto /*shapes*/) { return graph::Catching([&] { return graphs->Step(); }); },
      {signature.inputs[0].shape}};
  RONDO_ASSIGN(const graph::Graph step,
               StepGraph(source.import, signature, source.known_shapes, 1));
  Model model = Model::Of(signature, source, HashOfPlan(graphs->plan, precision));
  model.work = std::max<int64_t>(graph::Work(step), 1);
  model.expects_sequences = true;
  model.pipeline = graphs->pipeline;
  model.differentiable = std::make_shared<const Differentiable>(
      Differentiable{.import =
                         [graphs](std::span<const Shape> shapes, bool /*training*/) {
                           return graph::Catching([&] { return graphs->Recording(shapes[0][0]); });
                         },
                     .weights = graphs->weights});
  return model;
}

}  // namespace rondo

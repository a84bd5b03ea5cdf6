#include "server/loader/pipeline/tensor_stage.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "base/text.h"
#include "server/model/call.h"
#include "server/model/graph/step_graph.h"

namespace rondo::pipeline {
namespace {

// Of the models that one file makes, the one that takes the stage's inputs.
std::shared_ptr<const Model> Choose(const std::shared_ptr<const Model>& member,
                                    const v1::StageConfig& config) {
  const auto takes_all = [&](const Model& model) {
    return std::ranges::all_of(config.inputs(), [&](const auto& input) {
      return std::ranges::contains(model.signature.inputs, input.first, &Port::name);
    });
  };
  if (member->triton && member->triton->with_states && takes_all(*member->triton->with_states))
    return member->triton->with_states;
  const bool as_stored = member->stateless && (!member->expects_sequences || !takes_all(*member));
  return as_stored ? member->stateless : member;
}

TensorStage CallFile(const std::shared_ptr<const Model>& model, const std::string& prefix) {
  if (!model->differentiable) Reject(R"(its file makes no graph; set "graph": true to see why)");
  const bool is_stack = model->is_stack();
  const Signature& signature = is_stack ? model->differentiable->signature : model->signature;
  TensorStage stage{StageOfFile(*model, signature, prefix), signature.inputs};
  if (signature.frame > 0)
    stage.inputs[0].shape = signature.StepShape(signature.frame).value_or(Shape());
  for (const Port& output : signature.outputs)
    stage.outputs.push_back(*std::ranges::find(model->signature.outputs, output.name, &Port::name));
  const auto forward = is_stack ? model->differentiable->import_forward
                                : std::get<GraphSource>(model->computation).import;
  stage.build = [model, &signature, forward, prefix](const Context& context, auto inputs,
                                                     auto states) {
    const auto shapes =
        inputs | std::views::transform(&Value::shape) | std::ranges::to<std::vector>();
    std::vector<Value> all(inputs.begin(), inputs.end());
    std::ranges::copy(states, std::back_inserter(all));
    auto graph_of = forward;
    if (context.weights != nullptr) {
      graph_of = std::bind_back(model->differentiable->import, false);
      std::ranges::copy(WeightsAndKey(context, *model, prefix), std::back_inserter(all));
    }
    std::vector<Value> given =
        context.b.Call(OrThrow(StepGraph(graph_of, signature, shapes, 1)), all);
    for (auto [state, next] :
         std::views::zip(states, given | std::views::drop(signature.outputs.size())))
      state = context.b.Reshape(next, state.shape());
    given.resize(signature.outputs.size());
    return given;
  };
  return stage;
}

// A model that is no ONNX file takes the steps of one sequence.
TensorStage CallSteps(const std::shared_ptr<const Model>& model, const std::string& prefix) {
  OrThrow(CheckHasSequences(*model));
  if (model->stack().embedding) Reject("it has an embedding; export it as ONNX");
  const Signature& signature = model->signature;
  TensorStage stage{CallStack(model, prefix),
                    {{"x", DType::kF32, {kAnySize, 1, signature.input_size}}},
                    {{"y", DType::kF32, {kAnySize, 1, signature.output_size}}}};
  if (signature.last_step) stage.outputs[0].shape = {1, signature.output_size};
  stage.build = [last = signature.last_step, rows = std::move(stage.build)](
                    const Context& context, auto inputs, auto states) {
    Emitter& b = context.b;
    const Value y = b.Unsqueeze(rows(context, std::array{b.At(inputs[0], 1, 0)}, states)[0], 1);
    return std::vector{last ? b.At(y, 0, y.size(0) - 1) : y};
  };
  return stage;
}

// As in Triton, a batch of 1 may come or go between a model that has batches and one that has none.
Shape ShapeFor(const Shape& given, const Port& port, const TritonInterface::Reshapes& reshapes) {
  std::vector<Shape> shapes = {given, onnx::lowering::Joined({{1}, given})};
  if (!given.empty() && given[0] == 1) shapes.emplace_back(given.begin() + 1, given.end());
  const auto reshape = reshapes.find(port.name);
  for (const Shape& outer : shapes) {
    const std::optional inner = reshape == reshapes.end() ? outer : reshape->second.Inward(outer);
    if (inner && Fits(*inner, port)) return *inner;
  }
  if (Fits(given, port)) return given;
  Reject("its input {} is {}, and gets {}", Quoted(port.name),
         ShapeText(TritonInterface::Outer({port}, reshapes)[0].shape), ShapeText(given));
}

std::string TextOf(const std::vector<Port>& ports) {
  return Join(ports |
              std::views::transform([](const Port& port) { return ShapeText(port.shape); }));
}

}  // namespace

TensorStage CallWithTensors(const std::shared_ptr<const Model>& member,
                            const v1::StageConfig& config, const std::string& prefix) {
  if (member->pipeline) Reject("it is a pipeline of audio, which joins no pipeline of tensors");
  const std::shared_ptr<const Model> model = Choose(member, config);
  CheckJoinsGraph(*model);
  TensorStage stage =
      model->is_stack() && !model->from_onnx ? CallSteps(model, prefix) : CallFile(model, prefix);
  const auto triton = member->triton ? member->triton : std::make_shared<const TritonInterface>();
  stage.build = [triton, takes = stage.inputs, gives = stage.outputs,
                 call = std::move(stage.build)](const Context& context, auto outer, auto states) {
    std::vector<Value> inputs;
    for (const auto& [value, port] : std::views::zip(outer, takes))
      inputs.push_back(context.b.Reshape(value, ShapeFor(value.shape(), port, triton->inputs)));
    std::vector<Value> outputs = call(context, inputs, states);
    for (auto [value, port] : std::views::zip(outputs, gives)) {
      if (const auto found = triton->outputs.find(port.name); found != triton->outputs.end())
        value =
            context.b.Reshape(value, found->second.Outward(value.shape()).value_or(value.shape()));
    }
    return outputs;
  };
  stage.inputs = TritonInterface::Outer(std::move(stage.inputs), triton->inputs);
  stage.outputs = TritonInterface::Outer(std::move(stage.outputs), triton->outputs);
  stage.controls = triton->controls;
  stage.identity = Format("model {} from {} to {} with {}", model->identity.hash,
                          TextOf(stage.inputs), TextOf(stage.outputs), stage.states.size());
  return stage;
}

}  // namespace rondo::pipeline

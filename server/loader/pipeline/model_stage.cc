// A served model as a stage. It is called once for each row of its inputs.
#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "server/loader/pipeline/stage.h"
#include "server/model/call.h"
#include "server/model/graph/step_graph.h"

namespace rondo::pipeline {
namespace {

// More calls in a step than this make a loop, which is slower, but takes no time to compile.
constexpr int64_t kMostUnrolled = 4;
constexpr int64_t kMostDelay = 1 << 20;

void CheckFitForPipeline(const Model& model, size_t inputs) {
  CheckJoinsGraph(model);
  if (model.is_stack()) OrThrow(CheckHasSequences(model));
  const size_t own = model.is_stack() ? 1 : model.signature.inputs.size();
  if (inputs != own) {
    const auto name = [](const Port& port) { return Quoted(port.name); };
    Reject(R"(it takes {} value{} ({}), and gets {}; name a stage for each in "takes")", own,
           own == 1 ? "" : "s",
           Abridged(model.signature.inputs | std::views::take(own) | std::views::transform(name)),
           inputs);
  }
}

// For one sequence.
Port PortOf(const Model& model, size_t input) {
  if (model.is_stack()) return {"x", DType::kF32, {model.signature.input_size}};
  const Signature& signature = model.signature;
  Port port = signature.inputs[input];
  if (signature.frame > 0) port.shape = signature.StepShape(signature.frame).value_or(port.shape);
  if (signature.batch_axis && signature.batch_axis->input == input)
    port.shape[signature.batch_axis->axis] = 1;
  if (!IsFloat(port.type)) Reject("its input {} takes no floats", Quoted(port.name));
  return port;
}

// Audio is cut to the size that the port has.
Signal AsRows(const Signal& in, const Port& port) {
  if (!in.is_audio()) return in;
  if (std::ranges::contains(port.shape, kAnySize)) {
    Reject(
        R"(its input {} is {}, which leaves the samples of a call open; put a "frame" stage before it)",
        Quoted(port.name), ShapeText(port.shape));
  }
  const int64_t size = Elements(port.shape);
  return {{in.timing.rate, size, in.timing.lag}, size, Framing{size}};
}

Shape ShapeFor(const Port& port, const Signal& rows) {
  if (std::optional<Shape> shape = Signature{.inputs = {port}}.StepShape(rows.width)) return *shape;
  Reject("its input {} is {}, and gets {}", Quoted(port.name), ShapeText(port.shape), rows.Text());
}

// A file of whole sequences would take each row for a sequence of one step, and forget the others.
void RefuseLoneSteps(const Model& model, std::span<const Shape> shapes) {
  for (const auto& [port, shape] : std::views::zip(model.signature.inputs, shapes)) {
    const auto open = std::ranges::find_last(port.shape, kAnySize).begin();
    if (!model.mixes_steps || open == port.shape.end() || shape[open - port.shape.begin()] > 1)
      continue;
    Reject("it takes whole sequences, and cannot be called step by step: {}",
           model.no_streams_reason);
  }
}

// Gives the outputs of each call as a row. `fixed` are the graph's inputs after the states.
std::vector<Value> CallForEachRow(Emitter& b, const graph::Graph& graph,
                                  std::span<const Value> inputs, std::span<Value> states,
                                  std::span<const Value> fixed, size_t outputs) {
  // The next states, and then the outputs.
  const auto call = [&](std::span<const Value> now, std::span<const Value> rows) {
    std::vector<Value> all;
    for (const std::span<const Value> part : {rows, now, fixed}) {
      for (const Value& value : part)
        all.push_back(b.Reshape(value, graph.inputs[all.size()].shape));
    }
    const std::vector<Value> given = b.Call(graph, all);
    std::vector<Value> results;
    results.reserve(now.size() + outputs);
    for (const auto [state, next] : std::views::zip(now, given | std::views::drop(outputs)))
      results.push_back(b.Reshape(next, state.shape()));
    for (const Value& output : given | std::views::take(outputs)) {
      const Value flat = b.Reshape(output, {output.size()});
      results.push_back(flat.type == graph::Type::kFloat ? flat
                                                         : b.Apply(graph::Op::kToFloat, flat));
    }
    return results;
  };
  const auto keep_states = [&](std::vector<Value> results) {
    std::copy_n(results.begin(), states.size(), states.begin());
    results.erase(results.begin(), results.begin() + std::ssize(states));
    return results;
  };
  const int64_t count = inputs[0].size(0);
  if (count > kMostUnrolled) return keep_states(b.Repeat(count, states, inputs, call));
  std::vector<std::vector<Value>> by_output(outputs);
  for (int64_t row = 0; row < count; ++row) {
    const auto rows = inputs | std::views::transform([&](auto& all) { return b.At(all, 0, row); });
    const std::vector<Value> results =
        keep_states(call(states, std::ranges::to<std::vector>(rows)));
    for (auto [to, result] : std::views::zip(by_output, results)) to.push_back(result);
  }
  return by_output | std::views::transform([&](auto& rows) { return b.Stack(rows, 0); }) |
         std::ranges::to<std::vector>();
}

Stage CallGraph(const std::shared_ptr<const Model>& model, std::vector<Shape> shapes,
                const std::string& prefix) {
  const Signature& signature = model->signature;
  const auto forward = std::make_shared<const graph::Graph>(
      OrThrow(StepGraph(std::get<GraphSource>(model->computation).import, signature, shapes, 1)));
  Stage stage = StageOfFile(*model, signature, prefix);
  for (const auto& [listed, port] : std::views::zip(signature.outputs, forward->outputs)) {
    if (Elements(port.shape) == 0) Reject("its output {} has no values", Quoted(listed.name));
    stage.results.push_back({.width = Elements(port.shape)});
    stage.result_names.push_back(listed.name);
  }
  stage.build = [=](const Context& context, auto inputs, auto states) {
    const size_t outputs = model->signature.outputs.size();
    if (context.weights == nullptr)
      return CallForEachRow(context.b, *forward, inputs, states, {}, outputs);
    const graph::Graph graph = OrThrow(StepGraph(
        std::bind_back(model->differentiable->import, false), model->signature, shapes, 1));
    const std::vector<Value> fixed = WeightsAndKey(context, *model, prefix);
    return CallForEachRow(context.b, graph, inputs, states, fixed, outputs);
  };
  return stage;
}

}  // namespace

void CheckJoinsGraph(const Model& model) {
  if (std::holds_alternative<Fallback>(model.computation))
    Reject("it runs on ONNX Runtime, and so joins no graph: {}", model.engine_reason);
  for (const StatePort& state : model.signature.states) {
    if (state.kind == StatePort::Kind::kHeld)
      Reject(
          R"(it holds the input {}, which a pipeline cannot give; make that one of its config's "constants")",
          Quoted(state.name));
  }
}

Stage StageOfFile(const Model& model, const Signature& signature, const std::string& prefix) {
  Stage stage;
  for (const StatePort& state : signature.states)
    stage.states.push_back({{state.name, state.type, state.shape}, {}, {}, state.first});
  for (const auto& [name, weight] : model.differentiable->weights)
    stage.weights[prefix + name] = weight;
  return stage;
}

std::vector<Value> WeightsAndKey(const Context& context, const Model& model,
                                 const std::string& prefix) {
  std::vector<Value> values;
  for (const std::string& name : model.differentiable->weights | std::views::keys)
    values.push_back(context.weights->at(prefix + name));
  values.push_back(context.key);
  return values;
}

Stage CallModel(std::span<const Signal> in, const std::shared_ptr<const Model>& model,
                std::optional<int64_t> delay, const std::string& prefix) {
  CheckFitForPipeline(*model, in.size());
  const Signature& signature = model->signature;
  const Signal first = AsRows(in[0], PortOf(*model, 0));
  if (signature.sample_rate > 0 && signature.sample_rate != first.timing.rate) {
    Reject(
        R"(it was trained for {0} Hz, and gets {1}; set "sampleRate" to {0}, since a sequence can have any rate of its own, or put a "resample" stage before it)",
        signature.sample_rate, in[0].Text());
  }
  std::vector<Shape> shapes;
  std::vector<int64_t> widths;
  for (size_t input = 0; input < in.size(); ++input) {
    const Port port = PortOf(*model, input);
    const Signal rows = AsRows(in[input], port);
    if (rows.timing != first.timing)
      Reject("it cannot take {} together with {}", first.Text(), rows.Text());
    shapes.push_back(ShapeFor(port, rows));
    widths.push_back(rows.width);
  }
  RefuseLoneSteps(*model, shapes);
  const int64_t lag = delay.value_or(signature.delay);
  CheckRange("delay", lag, 0, kMostDelay);

  Stage stage = model->is_stack() ? CallStack(model, prefix) : CallGraph(model, shapes, prefix);
  stage.identity = Format("model {} {} {}", model->identity.hash,
                          Join(shapes | std::views::transform(ShapeText)), lag);
  stage.unit = first.timing.hop;
  for (Signal& result : stage.results) {
    const bool audio = in[0].is_audio() && result.width == first.width;
    result = audio ? in[0] : Signal{first.timing, result.width, first.framing};
    result.timing.lag += lag;
  }
  stage.build = [widths, results = stage.results, build = std::move(stage.build)](
                    const Context& context, auto inputs, auto states) {
    const auto with_width = [&](const Value& x, int64_t width) {
      return context.b.Reshape(x, {x.size() / width, width});
    };
    std::vector<Value> rows = build(
        context,
        std::views::zip_transform(with_width, inputs, widths) | std::ranges::to<std::vector>(),
        states);
    for (auto [value, result] : std::views::zip(rows, results))
      value = with_width(value, result.width);
    return rows;
  };
  return stage;
}

}  // namespace rondo::pipeline

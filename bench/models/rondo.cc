#include <algorithm>
#include <ranges>

#include "bench/models/side.h"
#include "engine/executable.h"
#include "graph/interpreter.h"
#include "graph/ports.h"
#include "server/loader/onnx/import/importer.h"

namespace rondo::bench {
namespace {

Shape OutputShape(const ModelCase& model, const graph::Port& port, int64_t streams, int64_t steps) {
  Shape shape = port.shape;
  if (!model.IsNextState(port.name)) shape.insert(shape.begin(), steps);
  shape.insert(shape.begin(), streams);
  return shape;
}

Result<graph::Graph> Import(const ModelCase& model, const NamedTensors& inputs) {
  RONDO_ASSIGN(const auto importer, onnx::Importer::Open(model.file));
  std::vector<Shape> shapes;
  for (const onnx::Value& input : model.file.graph().input()) {
    shapes.push_back(StepShape(inputs.at(input.name()), model.states.contains(input.name())));
  }
  RONDO_ASSIGN(graph::Graph graph, importer->Import(shapes));
  const auto find = [](const std::vector<graph::Port>& ports, const std::string& name) {
    return static_cast<int32_t>(std::ranges::find(ports, name, &graph::Port::name) - ports.begin());
  };
  for (const auto& [input, output] : model.states) {
    graph.states.push_back({find(graph.inputs, input), find(graph.outputs, output)});
  }
  return graph;
}

class InterpreterSide final : public Side {
 public:
  explicit InterpreterSide(const ModelCase& model) : model_(model) {}

  Status Load(const NamedTensors& inputs) override {
    RONDO_ASSIGN(graph_, Import(model_, inputs));
    return {};
  }

  Result<NamedTensors> Run(const NamedTensors& inputs) override {
    const auto [streams, steps] = model_.StreamsAndSteps(inputs);
    std::vector<graph::Scalars> values(graph_.inputs.size());
    NamedTensors results;
    for (int64_t token = 0; token < streams * steps; ++token) {
      for (const auto [port, value] : std::views::zip(graph_.inputs, values)) {
        const bool state = model_.states.contains(port.name);
        if (state && token % steps > 0) continue;
        const TensorView all = inputs.at(port.name).view();
        const int64_t first =
            (state ? token / steps : token) * Elements(port.shape) * SizeOf(all.type);
        value = graph::ToScalars({all.type, port.shape, all.bytes.substr(first)});
      }
      RONDO_ASSIGN(const std::vector<graph::Scalars> outputs, Interpret(graph_, values));
      for (const graph::State& state : graph_.states) values[state.input] = outputs[state.output];
      for (const auto [port, output] : std::views::zip(graph_.outputs, outputs)) {
        const bool state = model_.IsNextState(port.name);
        if (state && token % steps + 1 < steps) continue;
        Tensor& all =
            results.try_emplace(port.name, port.type, OutputShape(model_, port, streams, steps))
                .first->second;
        all.bytes += graph::ToTensor(output, port.type, port.shape).bytes;
      }
    }
    return results;
  }

  Result<double> Time(int64_t /*calls*/) override {
    return Invalid("the interpreter is not timed");
  }

 private:
  const ModelCase& model_;
  graph::Graph graph_;
};

class RondoSide final : public Side {
 public:
  RondoSide(const ModelCase& model, std::unique_ptr<Backend> backend, DType precision)
      : model_(model), backend_(std::move(backend)), precision_(precision) {}

  Status Load(const NamedTensors& inputs) override {
    RONDO_ASSIGN(graph_, Import(model_, inputs));
    for (const graph::State& state : graph_.states)
      states_.push_back(graph_.inputs.at(state.input));
    RONDO_ASSIGN(const auto compiled, engine::Compile(graph_, *backend_, {precision_}));
    executable_ = engine::MakeExecutable(*backend_, compiled);
    table_ = std::make_unique<engine::StateTable>(*backend_, states_);
    RunToEnd(executable_->Load());
    return backend_->Finish();
  }

  Result<NamedTensors> Run(const NamedTensors& inputs) override {
    const auto [streams, steps] = model_.StreamsAndSteps(inputs);
    for (const graph::Port& port : graph_.outputs) {
      outputs_[port.name] = Tensor::Zeros(port.type, OutputShape(model_, port, streams, steps));
    }
    streams_.assign(streams, {});
    rows_.clear();
    for (int64_t index = 0; index < streams; ++index) rows_.push_back(RowOf(inputs, index, steps));
    RunToEnd(executable_->Run(rows_, *table_));
    RONDO_TRY(backend_->Finish());
    for (int64_t index = 0; index < streams; ++index) {
      RONDO_TRY(rows_[index].status);
      const char* from = streams_[index].last.data();
      for (const graph::Port& state : states_) {
        const int64_t size = Elements(state.shape);
        char* to =
            outputs_[model_.states.at(state.name)].bytes.data() + index * size * SizeOf(state.type);
        graph::WritePort(from, graph::TypeOf(state.type), to, state.type, size);
        from += size * SizeOf(graph::TypeOf(state.type));
      }
      rows_[index].state = {.from = static_cast<int32_t>(index)};
    }
    return outputs_;
  }

  Result<double> Time(int64_t calls) override {
    const double seconds = executable_->Time(rows_, *table_, calls);
    RONDO_TRY(backend_->Finish());
    return seconds;
  }

  Result<std::string> Explain() override {
    std::string text;
    RunToEnd(executable_->Explain(std::ssize(rows_), text));
    RONDO_TRY(backend_->Finish());
    return text;
  }

 private:
  struct Stream {
    std::vector<engine::Steps<const char>> inputs;
    std::vector<engine::Steps<char>> outputs;
    std::string first, last;
  };

  engine::Row RowOf(const NamedTensors& inputs, int64_t index, int64_t steps) {
    Stream& stream = streams_[index];
    for (const graph::Port& port : graph_.inputs) {
      if (model_.states.contains(port.name)) continue;
      const Tensor& tensor = inputs.at(port.name);
      const int64_t bytes = Elements(port.shape) * SizeOf(tensor.type);
      stream.inputs.push_back({tensor.bytes.data() + index * steps * bytes, tensor.type, bytes});
    }
    for (const graph::Port& port : graph_.outputs) {
      if (model_.IsNextState(port.name)) continue;
      const int64_t bytes = Elements(port.shape) * SizeOf(port.type);
      stream.outputs.push_back(
          {outputs_[port.name].bytes.data() + index * steps * bytes, port.type, bytes});
    }
    stream.first = stream.last = std::string(table_->bytes(), '\0');
    char* to = stream.first.data();
    for (const graph::Port& state : states_) {
      const Tensor& tensor = inputs.at(state.name);
      const int64_t size = Elements(state.shape);
      graph::ReadPort(tensor.bytes.data() + index * size * SizeOf(tensor.type), tensor.type, to,
                      graph::TypeOf(state.type), size);
      to += size * SizeOf(graph::TypeOf(state.type));
    }
    return {
        steps,
        stream.inputs,
        stream.outputs,
        {.given = stream.first, .to = static_cast<int32_t>(index), .exported = stream.last.data()}};
  }

  const ModelCase& model_;
  std::unique_ptr<Backend> backend_;
  DType precision_;
  graph::Graph graph_;
  std::vector<graph::Port> states_;
  std::unique_ptr<engine::Executable> executable_;
  std::unique_ptr<engine::StateTable> table_;
  std::vector<Stream> streams_;
  std::vector<engine::Row> rows_;
  NamedTensors outputs_;
};

}  // namespace

std::unique_ptr<Side> MakeInterpreterSide(const ModelCase& model) {
  return std::make_unique<InterpreterSide>(model);
}

std::unique_ptr<Side> MakeRondoSide(const ModelCase& model, std::unique_ptr<Backend> backend,
                                    DType precision) {
  return std::make_unique<RondoSide>(model, std::move(backend), precision);
}

}  // namespace rondo::bench
